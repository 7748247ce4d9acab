"""Correlation between cells and their k-th nearest neighbours, and its two length scales."""

import numpy as np

from cytostate._api import public_function
from cytostate._data.container import Container, Data, Mask
from cytostate._errors import InputError
from cytostate._methods.spatial.correlation import compute_neighbor_correlation
from cytostate._methods.spatial.decay import DECAY_COLUMNS, evaluate_decay, fit_decay
from cytostate._methods.spatial.knn import KnnIndex
from cytostate._numerics.blocks import Array
from cytostate._numerics.parallel import ThreadExecutor
from cytostate._results.serialization import serialize_params
from cytostate._results.store import Fields, Writer
from cytostate._validation import check_count

from .spatial_input import (
    MAX_NEIGHBORS,
    SampleMarks,
    SpatialInput,
    build_size_columns,
    get_default_key,
    summarize_permutations,
)

_SUMMARY_RANK = 5
_MIN_CELLS, _MIN_EXPLAINED_FRACTION = 100, 0.5
_MAX_RESIDUAL = 0.05 / 100  # per point; the paper bounds the sum over its 100 neighbours


@public_function
def spatial_correlation(
    data: Data,
    key: str,
    *,
    neighbor_key: str | None = None,
    n_neighbors: int = 100,
    n_permutations: int = 0,
    sample_key: str | None = None,
    spatial_key: str = "spatial",
    mod: str | None = None,
    mask_obs: Mask = None,
    mask_neighbors: Mask = None,
    key_added: str | None = None,
    copy: bool = False,
    rng: int | np.random.Generator | None = 0,
    n_jobs: int | None = None,
) -> "Data | None":
    """Correlate each cell's class or weights with those of its k-th nearest neighbour, within each sample.

    As in Gaglia, Kabraji et al. (2022, Nature Cell Biology), the curve over the mean distance r to that neighbour is
    fitted with ``a1 exp(-r / l1) + a2 exp(-r / l2)``: a short scale of niches and a long one of neighbourhoods.
    A cell is never its own neighbour.

    Parameters
    ----------
    key
        The variable of the centre (source) cell: a column of `.obs` with labels or floats, a marker or gene, or the
        key of a component result, whose weights are used. ``"obs:<key>"`` takes that result's labels instead. Markers
        are read after `pp.normalize_markers`, and counts are log-normalised. Cells whose value is missing or
        "excluded" are left out.
    neighbor_key
        The variable of its neighbours (the target). By default `key`.
    n_neighbors
        The largest k. Increase it if `l2` exceeds the largest distance.
    n_permutations
        The number of permutations within each sample, for a null band and p-values.
    sample_key
        The column of `.obs` that names each cell's sample. By default the conventional one, if there is any.
    mask_obs
        The cells at the centre: a boolean array, or the name of a boolean column of `.obs`.
    mask_neighbors
        The cells that can be neighbours, such as immune cells around tumour cells. By default `mask_obs`.
    key_added
        The name under which to store the result. By default ``"<key>_spatial_correlation"``.

    Returns
    -------
    `None`, or a changed copy. A correlation is NaN where a side does not vary or a sample has too few cells.

    `.uns[key_added]["table"]`
        A row per `sample`, `source`, `target` and `k`: `distance`, `correlation` and the curve `fitted`. With
        permutations, the 95% band `null_low` and `null_high`, and the two-sided `pvalue` and `fdr`.
    `.uns[key_added]["summary"]`
        A row per `sample`, `source` and `target`: `n_source`, `n_target`, the table's columns at k = 5, and the fit:
        `a1`, `l1`, `a2`, `l2`, `residual`, `well_fitted`, `l1_unresolved` (below the first distance) and
        `l2_extrapolated` (beyond the last). A term that is not needed has amplitude 0 and length NaN. Within one
        group of cells, only self-correlations are fitted.
    `.uns[key_added]["input"]`
        The sample column, the coordinates and their `unit`, if it is known.

    Examples
    --------
    >>> import cytostate as cs
    >>> adata = cs.datasets.tissue(3000, n_samples=1)
    >>> cs.tl.spatial_correlation(adata, "true_lineage")
    >>> summary = adata.uns["true_lineage_spatial_correlation"]["summary"]
    >>> summary.query("source == 'epithelial'")["correlation"].gt(0).tolist()
    [True, False, False]
    """
    params = serialize_params(locals())
    k = check_count("n_neighbors", n_neighbors, maximum=MAX_NEIGHBORS)
    n_permutations = check_count("n_permutations", n_permutations, minimum=0)
    container, executor = Container(data, mod), ThreadExecutor(n_jobs)
    keys, masks = (key, neighbor_key), (mask_obs, mask_neighbors)
    inputs = SpatialInput.from_container(container, keys, masks, sample_key, spatial_key, allow_numeric=True)
    key_added = get_default_key(key, "spatial_correlation") if key_added is None else key_added
    writer = Writer(container, key_added, "spatial_correlation", copy=copy, parents=inputs.parents)
    inputs.check_memory("n_neighbors", k, n_permutations, executor)
    points, rngs = inputs.coordinates.points, np.random.default_rng(rng).spawn(len(inputs.coordinates.samples))

    def analyze_sample(
        sample: SampleMarks, i: int, sample_executor: ThreadExecutor
    ) -> tuple[dict[str, Array], dict[str, Array]]:
        distances = np.full(k, np.nan)
        permutations = np.full((n_permutations + 1, sample.source.n_columns, sample.target.n_columns, k), np.nan)
        if len(sample.sources) > 1 and len(sample.targets) > 1:
            knn_index = KnnIndex.from_points(points, sample.sources, sample.targets)
            n_ranks = min(k, knn_index.max_neighbors)
            distances[:n_ranks], permutations[..., :n_ranks] = compute_neighbor_correlation(
                knn_index, sample.source, sample.target, n_ranks, n_permutations, rngs[i], sample_executor
            )
            extent = max(np.ptp(knn_index.queries.x), np.ptp(knn_index.queries.y))
        else:
            extent = 0.0
        fitted, fit = _fit_sample_decay(sample, distances, permutations[0], extent)
        curves = {
            "k": np.arange(1, k + 1),
            "distance": distances,
            "correlation": permutations[0],
        } | summarize_permutations(permutations, 0.0)
        at_rank = {name: values[..., [min(_SUMMARY_RANK, k) - 1]] for name, values in curves.items()}
        return curves | {"fitted": fitted}, build_size_columns(sample) | at_rank | fit

    table, summary = map(inputs.build_table, zip(*inputs.map_samples(analyze_sample, executor), strict=True))
    if table["distance"].isna().all():
        raise InputError("No sample has two cells in each group. Check sample_key and the masks.")
    if table["correlation"].isna().all():
        raise InputError(f"{key!r} does not vary among any sample's cells or their neighbours. Check the masks.")
    table = table[table["distance"].notna()].reset_index(drop=True)
    return writer.write(Fields(uns=inputs.build_entry(table=table, summary=summary)), params)


def _fit_sample_decay(
    sample: SampleMarks, distances: Array, curves: Array, extent: float
) -> tuple[Array, dict[str, Array]]:
    """Return the fitted `curves` (n_source, n_target, k) and the summary columns of the fit."""
    shape, valid_distances = curves.shape[:2], distances[~np.isnan(distances)]
    fit_mask = np.eye(shape[0], shape[1], dtype=bool) | (sample.target is not sample.source)
    fits = np.full((*shape, len(DECAY_COLUMNS)), np.nan)
    fits[fit_mask] = fit_decay(valid_distances, curves[fit_mask][:, : len(valid_distances)])
    columns = {name: fits[..., [i]] for i, name in enumerate(DECAY_COLUMNS)}
    sum_of_squares = np.square(curves[..., : len(valid_distances)]).sum(axis=-1, keepdims=True)
    columns["well_fitted"] = (
        (build_size_columns(sample)["n_source"] > _MIN_CELLS)
        & (
            columns["residual"]
            < np.minimum(_MAX_RESIDUAL * len(valid_distances), (1 - _MIN_EXPLAINED_FRACTION) * sum_of_squares)
        )
        & (np.fmax(columns["l1"], columns["l2"]) < extent)
    )
    columns["l1_unresolved"] = columns["l1"] < distances[0]
    columns["l2_extrapolated"] = columns["l2"] > valid_distances.max(initial=0)
    return evaluate_decay(distances, fits.reshape(-1, len(DECAY_COLUMNS))).reshape(curves.shape), columns
