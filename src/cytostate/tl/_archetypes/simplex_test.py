"""`tl.simplex_test`: a permutation test of the simplex shape of an archetype fit."""

import numpy as np
import pandas as pd

from cytostate._api import public_function
from cytostate._data.container import Container, Data
from cytostate._errors import InputError
from cytostate._methods.archetypes.simplex_test import NULLS, run_simplex_test
from cytostate._numerics.parallel import ThreadExecutor
from cytostate._numerics.statistics import compute_permutation_pvalue
from cytostate._results.components import read_components
from cytostate._results.serialization import serialize_params
from cytostate._results.store import Fields, Writer
from cytostate._validation import check_count

from .cell_mask import get_fitted_cell_mask

_CELLS_PER_ARCHETYPE = 5


@public_function
def simplex_test(
    data: Data,
    key: str = "aanet",
    *,
    n_permutations: int = 199,
    mod: str | None = None,
    key_added: str | None = None,
    copy: bool = False,
    rng: int | np.random.Generator | None = 0,
    n_jobs: int | None = None,
) -> "Data | None":
    """Test by permutation whether the cells fill a simplex, since `tl.aanet` returns archetypes for any distribution.

    The statistic is the mean distance of the cells to the largest simplex whose vertices are cells, in the leading
    k - 1 whitened principal components. It is compared with two null distributions: each component permuted
    independently, as in the t-ratio test (Hart et al. 2015), and each cell rotated randomly about the centre. Both
    must be rejected. At most 2,000 cells are used, without outliers.

    Parameters
    ----------
    key
        The name of a result of `tl.aanet`, with at least 3 archetypes.
    n_permutations
        The number of draws from each null. The smallest p-value is 1 / (`n_permutations` + 1).
    key_added
        The name under which to store the result. By default, `"<key>_simplex_test"`.

    Returns
    -------
    `None`, or the copy. It sets `.uns["<key>_simplex_test"]`:

    `table`
        One row: `n_archetypes`, `overhang` (the mean distance outside the simplex), `ratio` (to the mean of the nearer
        null; well below 1 for a simplex), `pvalue_shuffled`, `pvalue_rotated`, and the larger of the two as `pvalue`
        and `fdr`.
    `null`
        The overhang in each draw, with a column for each null.

    Examples
    --------
    >>> import cytostate as cs
    >>> adata = cs.datasets.curved_simplex(500, 3, radius=0.5)
    >>> cs.tl.aanet(adata, 3, model="linear")
    >>> cs.tl.simplex_test(adata, n_permutations=99)
    >>> adata.uns["aanet_simplex_test"]["table"]["pvalue"].item()
    0.01
    """
    params = serialize_params(locals())
    n_permutations = check_count("n_permutations", n_permutations, maximum=1_000_000)
    container = Container(data, mod)
    result = read_components(container, key, "aanet")
    key_added = f"{key}_simplex_test" if key_added is None else key_added
    writer = Writer(container, key_added, "simplex_test", copy=copy, parents=key)
    k = len(result.names)
    if k < 3:
        raise InputError(f"The test needs at least 3 archetypes, but {key!r} has {k}. Increase n_archetypes.")
    hint = "The test needs cells from tl.aanet or tl.project."
    points = container.get_embedding(f"{key}_pca", get_fitted_cell_mask(container, key, result), hint=hint)
    if len(points) < _CELLS_PER_ARCHETYPE * k:
        raise InputError(f"Testing {k} archetypes needs {_CELLS_PER_ARCHETYPE * k} cells, but there are {len(points)}.")

    test = run_simplex_test(points, k, n_permutations, np.random.default_rng(rng), ThreadExecutor(n_jobs))
    pvalues = compute_permutation_pvalue(-test.overhang, -test.null)
    row = {"n_archetypes": k, "overhang": test.overhang, "ratio": test.overhang / test.null.mean(axis=0).min()}
    row |= {f"pvalue_{name}": pvalue for name, pvalue in zip(NULLS, pvalues, strict=True)}
    table = pd.DataFrame([row | {"pvalue": pvalues.max(), "fdr": pvalues.max()}])
    return writer.write(Fields(uns={"table": table, "null": pd.DataFrame(test.null, columns=NULLS)}), params)
