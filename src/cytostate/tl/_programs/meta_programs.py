"""Programs that recur across tumours."""

from collections.abc import Sequence
from functools import partial
from numbers import Real
from typing import Any, Literal, cast

import numpy as np
import pandas as pd
from anndata import AnnData
from scipy import sparse

from cytostate._api import public_function
from cytostate._data.container import Container, Data, Mask
from cytostate._data.matrix import InputScale, Matrix, read_matrix
from cytostate._errors import InputError
from cytostate._messages import format_items, suppress_user_warnings, track_progress, warn_user
from cytostate._methods.recurrence import (
    MetaPrograms,
    SampleExpression,
    assign_members,
    compute_signatures,
    find_meta_programs,
    get_default_min_samples,
    get_signature_size,
)
from cytostate._numerics.blocks import Array
from cytostate._numerics.matching import find_top_rows
from cytostate._numerics.moments import compute_column_moments, compute_row_sums
from cytostate._numerics.parallel import ThreadExecutor
from cytostate._numerics.row_blocks import RowBlocks
from cytostate._results.components import list_component_fields
from cytostate._results.keys import get_weights_key
from cytostate._results.serialization import serialize_params
from cytostate._results.store import Writer
from cytostate._validation import MAX_COMPONENTS, check_choice, check_count, resolve_component_counts
from cytostate.tl._archetypes.aanet import aanet
from cytostate.tl._topics.titan import titan

from .from_loadings import build_linear_fields
from .per_sample import fit_topic_scores, map_row_groups

_DEFAULT_COUNTS = {"titan": (4, 6, 8, 10), "aanet": (3, 4, 5, 6, 7)}
_MIN_CELLS_PER_COMPONENT = 5
# The fits only seed signatures that are refined on all genes, so they can be coarser than titan's default.
_COARSE_TITAN_ARGUMENTS: dict[str, Any] = {"n_top_genes": 2000, "n_passes": 15}
_MIN_COARSE_CELLS = 100  # with fewer cells, the ranking of variable genes is noisy


@public_function
def meta_programs(
    data: Data,
    sample_key: str,
    *,
    method: Literal["titan", "aanet"] = "titan",
    n_components: int | Sequence[int] | None = None,
    min_cells: int = 20,
    min_samples: int | None = None,
    threshold: float = 0.4,
    mod: str | None = None,
    layer: str | None = None,
    use_raw: bool = False,
    input_scale: InputScale = "auto",
    mask_obs: Mask = None,
    mask_var: Mask = None,
    key_added: str = "meta_programs",
    copy: bool = False,
    rng: int | np.random.Generator | None = 0,
    n_jobs: int | None = None,
    **arguments: Any,
) -> "Data | None":
    """Find meta-programs: gene programs of intratumour heterogeneity that recur across tumours.

    Pooled malignant cells cluster by patient, so each tumour is fitted separately. The top genes of a component must
    also correlate in other tumours. Such components are refined on all tumours that show them, and merged.

    The input is counts, linear values such as TPM, or their logarithms, usually masked to the malignant cells.

    Parameters
    ----------
    sample_key
        The column of `.obs` that names the tumours.
    method
        The tool that fits each tumour.
    n_components
        The numbers of components with which each tumour is fitted: by default 4, 6, 8 and 10 topics, or 3 to 7
        archetypes. A tumour gets at most one component per 5 cells.
    min_cells
        Tumours with fewer cells are not fitted, though their cells get weights.
    min_samples
        The number of tumours in which a meta-program must be present. By default 5% of those fitted, and at least 2.
    threshold
        Components are clustered, by average linkage, down to this cosine similarity before they are refined.
    arguments
        Passed to the tool. For tumours of 100 cells or more, titan defaults to `n_top_genes=2000` and `n_passes=15`.

    Returns
    -------
    `None`, or the copy. It sets the fields of a component result. The loadings are disjoint signatures of up to
    50 genes, and the scores are the correlations of all genes with it. The weights are signed: least squares of each
    cell's standardised log expression on the signatures. `.uns[key_added]` also has:

    `table`
        A row per meta-program: `component`, the `n_samples` in which it is present, and its `n_members`.
    `support`
        A row per meta-program and fitted `sample`: the mean `correlation` of the signature genes there, `present`,
        the number of the sample's components that are its members (`n_members`), and their best `similarity`.
    `members`, `member_genes`
        For :func:`~cytostate.pl.member_programs`: a row per meta-program and `sample` with the `similarity` of the
        best member, and that member's top genes.

    Examples
    --------
    >>> import cytostate as cs
    >>> cells = cs.datasets.tumours(4)
    >>> cs.tl.meta_programs(cells, "tumour")
    >>> cells.uns["meta_programs"]["table"]["n_samples"].tolist()
    [4, 4, 4, 2, 2]
    """
    params = serialize_params({name: value for name, value in locals().items() if name != "arguments"} | arguments)
    check_choice("method", method, list(_DEFAULT_COUNTS))
    container = Container(data, mod)
    writer = Writer(container, key_added, "meta_programs", copy=copy, output_fields=list_component_fields(key_added))
    check_count("min_cells", min_cells, minimum=2 * _MIN_CELLS_PER_COMPONENT)
    if min_samples is not None:
        check_count("min_samples", min_samples)
    if not (isinstance(threshold, Real) and 0 < threshold <= 1):
        raise InputError(f"threshold must be a cosine similarity in (0, 1]; got {threshold!r}.")
    limit = f"the limit is {MAX_COMPONENTS} components"
    defaults = _DEFAULT_COUNTS[method]
    counts = resolve_component_counts("n_components", n_components, defaults, maximum=MAX_COMPONENTS, reason=limit)
    matrix = read_matrix(
        container,
        "counts",
        layer=layer,
        use_raw=use_raw,
        input_scale=input_scale,
        mask_obs=mask_obs,
        mask_var=mask_var,
        layout="csr",
        n_jobs=n_jobs,
    )
    tumours = _select_tumours(container, sample_key, matrix, min_cells, min_samples or 2)
    min_samples = min_samples or get_default_min_samples(len(tumours))
    streams = np.random.default_rng(rng).spawn(len(tumours))
    map_samples = partial(map_row_groups, matrix, list(tumours.values()))
    scale: InputScale = "counts" if matrix.scale == "counts" else "linear"
    results = map_samples(partial(_fit_tumour, method, counts, arguments, scale), streams)
    fits = list(track_progress(results, "tumours", len(tumours)))
    components = sparse.hstack(fits, format="csc")
    sources = np.repeat(np.arange(len(fits)), [fit.shape[1] for fit in fits])
    programs = find_meta_programs(components, sources, map_samples, threshold, min_samples)
    names = [f"MP_{i + 1}" for i in range(programs.scores.shape[1])]
    if not names:
        raise InputError(
            f"No program recurs in {min_samples} of these {len(tumours)} samples. "
            "Lower min_samples, or pass more cells for each."
        )
    columns = np.flatnonzero(compute_column_moments(matrix.rows).n_nonzero)
    loadings, scores = programs.disjoint_signatures[columns], programs.scores[columns]
    fields = build_linear_fields(container, key_added, matrix, columns, names, loadings, scores, signed=True)
    similarity, is_member = assign_members(programs, components, sources)
    fields.uns |= _build_support_tables(programs, similarity, is_member, sources, names, list(tumours))
    program_indices, best = _find_best_members(similarity, is_member, sources)
    fields.uns["members"] = pd.DataFrame(
        {
            "component": np.array(names)[program_indices],
            "sample": np.array(list(tumours))[sources[best]],
            "similarity": similarity[program_indices, best],
        }
    )
    top_genes = find_top_rows(components[:, best].toarray(), get_signature_size(len(matrix.genes)))
    fields.uns["member_genes"] = matrix.genes[top_genes.T]
    return writer.write(fields, params)


def _select_tumours(
    container: Container, sample_key: str, matrix: Matrix, min_cells: int, min_samples: int
) -> dict[str, Array]:
    groups, detected = container.get_groups(sample_key, matrix.obs_mask), matrix.rows.map_concat(compute_row_sums) > 0
    tumours = {
        name: cells[detected[cells]] for name, cells in zip(groups.labels, groups.get_member_indices(), strict=True)
    }
    large = {name: cells for name, cells in tumours.items() if len(cells) >= min_cells}
    if len(large) < min_samples:
        raise InputError(
            f"Only {len(large)} of the {len(tumours):,} samples in {sample_key!r} have {min_cells} cells, but "
            f"min_samples is {min_samples}. Check sample_key, or lower min_cells."
        )
    if small := [name for name in tumours if name not in large]:
        warn_user(
            f"{len(small)} samples have fewer than {min_cells} cells, and were not fitted: {format_items(small)}."
        )
    return large


def _fit_tumour(
    method: str,
    counts: list[int],
    arguments: dict[str, Any],
    input_scale: InputScale,
    rows: RowBlocks,
    rng: np.random.Generator,
) -> sparse.csc_array:
    """Return the signatures (genes x components) of one tumour's fits."""
    counts = sorted({min(count, rows.shape[0] // _MIN_CELLS_PER_COMPONENT) for count in counts})
    block, streams = rows.collect(), rng.spawn(len(counts))
    options: dict[str, Any] = {"input_scale": input_scale, "n_jobs": cast(ThreadExecutor, rows.executor).n_jobs}
    is_coarse = method == "titan" and rows.shape[0] >= _MIN_COARSE_CELLS

    def fit_weights(count: int, stream: np.random.Generator) -> Array:
        tumour = AnnData(block)
        fit = titan if method == "titan" else aanet
        fit(tumour, count, **(_COARSE_TITAN_ARGUMENTS | arguments if is_coarse else arguments), **options, rng=stream)
        return tumour.obsm[get_weights_key(method)]

    with suppress_user_warnings():  # a poor trial fit needs no action: it will not recur
        if is_coarse and not arguments:
            weights = fit_topic_scores(AnnData(block), counts, streams, **_COARSE_TITAN_ARGUMENTS, **options)
        else:
            weights = list(map(fit_weights, counts, streams))
    correlations = SampleExpression(rows).correlate_genes(np.nan_to_num(np.hstack(weights)))
    return sparse.csc_array(compute_signatures(correlations))


def _build_support_tables(
    programs: MetaPrograms, similarity: Array, is_member: Array, sources: Array, names: list[str], samples: list[str]
) -> dict[str, pd.DataFrame]:
    starts = np.searchsorted(sources, np.arange(len(samples)))
    support = pd.DataFrame(
        {
            "component": np.repeat(names, len(samples)),
            "sample": np.tile(samples, len(names)),
            "n_members": np.add.reduceat(is_member, starts, axis=1, dtype=np.int64).ravel(),
            "similarity": np.maximum.reduceat(similarity, starts, axis=1).ravel(),
            "correlation": programs.correlation.T.ravel(),
            "present": programs.present.T.ravel(),
        }
    )
    counts = {"n_samples": programs.present.sum(axis=0), "n_members": is_member.sum(axis=1)}
    return {"table": pd.DataFrame({"component": names, **counts}), "support": support}


def _find_best_members(similarity: Array, is_member: Array, sources: Array) -> tuple[Array, Array]:
    """Return the program and component indices of each program's best member in each sample, the most similar first."""
    programs, components = np.nonzero(is_member)
    order = np.lexsort((-similarity[programs, components], programs))
    order = order[~pd.MultiIndex.from_arrays([programs[order], sources[components[order]]]).duplicated()]
    return programs[order], components[order]
