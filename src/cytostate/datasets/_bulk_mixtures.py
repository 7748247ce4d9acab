"""Bulk samples of known composition, with a single-cell reference."""

import numpy as np
import pandas as pd
from anndata import AnnData
from scipy import sparse

from cytostate._api import public_function
from cytostate._data.container import Container
from cytostate._data.matrix import InputScale, read_matrix
from cytostate._errors import InputError
from cytostate._messages import format_items
from cytostate._numerics.blocks import Array, Block, as_dense
from cytostate._numerics.moments import compute_row_sums
from cytostate._validation import check_count

_CELLS_PER_TYPE = 200


@public_function
def bulk_mixtures(
    cells: AnnData | None = None,
    groupby: str = "cell_type",
    *,
    n_samples: int = 100,
    n_cells: int = 500,
    n_types: int = 4,
    n_genes: int = 2000,
    platform_sd: float = 0.0,
    layer: str | None = None,
    input_scale: InputScale = "auto",
    rng: int | np.random.Generator | None = 0,
) -> tuple[AnnData, AnnData]:
    """Simulate pseudobulk mixtures of labelled cells, with a reference of held-out cells.

    Half of the cells of each type become the reference. Each sample draws proportions from a flat Dirichlet
    distribution, and then cells of the other half, with replacement.

    Parameters
    ----------
    cells
        Counts of labelled cells, such as :func:`pbmc`. By default cells are simulated.
    groupby
        The column of `cells.obs` that holds their types. Cells without one are left out.
    n_samples
        The number of bulk samples.
    n_cells
        The number of cells in each.
    n_types
        The number of simulated types.
    n_genes
        The number of simulated genes.
    platform_sd
        Multiply each gene of the bulk by one log-normal factor, whose natural logarithm has this standard deviation,
        as when bulk and reference come from different protocols.

    Returns
    -------
    The bulk samples, and the reference with its types in `.obs[groupby]`. The bulk has two tables of samples x types:
    `.obsm["true_proportions"]`, its RNA fractions, and `.obsm["true_cell_fractions"]`, its cell fractions.
    Their columns are named in `.uns["true_types"]`.

    Examples
    --------
    >>> import cytostate as cs
    >>> bulk, reference = cs.datasets.bulk_mixtures(cs.datasets.pbmc(), n_samples=20)
    >>> bulk.shape, bulk.obsm["true_proportions"].shape
    ((20, 765), (20, 10))
    """
    for name, value in {"n_samples": n_samples, "n_cells": n_cells, "n_types": n_types, "n_genes": n_genes}.items():
        check_count(name, value)
    generator = np.random.default_rng(rng)
    cells = _simulate_cells(n_types, n_genes, groupby, generator) if cells is None else cells
    container = Container(cells)
    types = container.get_groups(groupby, missing=True)
    if single := [label for label, size in zip(types.labels, types.sizes, strict=True) if size < 2]:
        raise InputError(f"Each type needs 2 cells, one to mix and one for the reference. Drop {format_items(single)}.")
    rows = read_matrix(container, "counts", layer=layer, input_scale=input_scale, layout="csr").rows
    halves = [np.array_split(generator.permutation(members), 2) for members in types.get_member_indices()]

    cell_counts = generator.multinomial(n_cells, generator.dirichlet(np.ones(len(types)), n_samples))
    cell_indices = np.hstack(
        [generator.choice(mixed, cell_counts[:, code].sum()) for code, (mixed, _) in enumerate(halves)]
    )
    samples = np.tile(np.arange(n_samples), len(types)).repeat(cell_counts.T.ravel())
    copies = sparse.csr_array((np.ones(len(cell_indices)), (cell_indices, samples)), shape=(cells.n_obs, n_samples))
    counts = rows.map_sum(_sum_cells, by_row=[copies])
    if platform_sd:
        counts = np.round(counts * generator.lognormal(0, platform_sd, cells.n_vars))
    rna = np.zeros(cell_counts.shape)
    np.add.at(rna, (samples, types.codes[cell_indices]), rows.map_concat(compute_row_sums)[cell_indices])

    bulk = AnnData(
        counts.astype(np.float32),
        obs=pd.DataFrame(index=[f"sample_{i + 1}" for i in range(n_samples)]),
        var=cells.var.copy(),
        obsm={"true_proportions": rna / rna.sum(axis=1, keepdims=True), "true_cell_fractions": cell_counts / n_cells},
        uns={"true_types": np.array(types.labels, dtype=object)},
    )
    reference_indices = np.sort(np.concatenate([other for _, other in halves]))
    return bulk, AnnData(
        sparse.csr_matrix(rows.take(reference_indices)), cells.obs.iloc[reference_indices].copy(), cells.var.copy()
    )


def _sum_cells(block: Block, copies: sparse.csr_array) -> Array:
    return as_dense(copies.T @ block)


def _simulate_cells(n_types: int, n_genes: int, groupby: str, rng: np.random.Generator) -> AnnData:
    """Simulate negative binomial counts. All genes differ slightly between types, and a fifth are markers."""
    marker_types = np.where(rng.random(n_genes) < 0.2, rng.integers(n_types, size=n_genes), -1)
    folds = np.where(marker_types < 0, 1, np.where(marker_types == np.arange(n_types)[:, None], 4, 0.1))
    profiles = rng.lognormal(0, 1.5, n_genes) * rng.lognormal(0, 0.3, folds.shape) * folds
    types = np.repeat(np.arange(n_types), _CELLS_PER_TYPE)
    library_sizes = 3000 * rng.lognormal(0, 0.3, n_types)[types] * rng.lognormal(0, 0.3, len(types))
    means = (profiles / profiles.sum(axis=1, keepdims=True))[types] * library_sizes[:, None]
    labels = pd.Categorical.from_codes(types, [f"Type_{i + 1}" for i in range(n_types)])
    return AnnData(
        sparse.csr_matrix(rng.poisson(rng.gamma(3, means / 3)), dtype=np.float32),
        obs=pd.DataFrame({groupby: labels}, index=[f"cell_{i + 1}" for i in range(len(types))]),
        var=pd.DataFrame(index=[f"gene_{i + 1}" for i in range(n_genes)]),
    )
