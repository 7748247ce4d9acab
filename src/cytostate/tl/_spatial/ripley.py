"""Ripley's K and L within and between classes of cells."""

import numpy as np

from cytostate._api import public_function
from cytostate._data.container import Container, Data, Mask
from cytostate._domain.coordinates import MICROMETRES, Coordinates
from cytostate._errors import InputError
from cytostate._methods.spatial.pairs import PairCounts, count_pairs
from cytostate._methods.spatial.spatial_index import estimate_cell_spacing
from cytostate._numerics.blocks import Array
from cytostate._numerics.parallel import ThreadExecutor
from cytostate._numerics.statistics import compute_permutation_pvalue
from cytostate._results.serialization import serialize_params
from cytostate._results.store import Fields, Writer
from cytostate._validation import check_count, check_positive

from .spatial_input import SampleMarks, SpatialInput, build_size_columns, get_default_key, summarize_permutations

_DEFAULT_MICROMETRES, _DEFAULT_SPACINGS = 200.0, 20


@public_function
def ripley(
    data: Data,
    key: str,
    *,
    neighbor_key: str | None = None,
    max_distance: float | None = None,
    n_radii: int = 50,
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
    """Compute Ripley's K and L functions for every pair of classes, within each sample.

    `K` and `L` are those of Gaglia, Kabraji et al. (2022, Nature Cell Biology), which are biased by tissue edges and
    holes. Prefer `L_corrected`, which compares each count of pairs with its exact
    expectation under shuffled labels: above the radius it means clustering, whatever the shape of the tissue.
    The expression matrix is not read.

    Parameters
    ----------
    key
        The column of `.obs` with the labels of the cell at the centre (the source). Cells whose label is missing or
        "excluded" are left out.
    neighbor_key
        The column with the labels of its neighbours (the target). By default `key`.
    max_distance
        The largest radius, in the unit of the coordinates. By default 200 if that is known to be micrometres, and
        otherwise about 20 cell spacings. Time grows with its square.
    n_radii
        The number of evenly spaced radii.
    n_permutations
        The number of label permutations within each sample, for a null band and p-values.
    sample_key
        The column of `.obs` that names each cell's sample. By default the conventional one, if there is any.
    mask_obs
        The cells at the centre: a boolean array, or the name of a boolean column of `.obs`. They are also the
        background, so pass all tumour cells rather than one class of them.
    mask_neighbors
        The cells that can be neighbours. By default `mask_obs`.
    key_added
        The name under which to store the result. By default ``"<key>_ripley"``.

    Returns
    -------
    `None`, or a changed copy. Values are NaN where a sample lacks a class.

    `.uns[key_added]["table"]`
        A row per `sample`, `source`, `target` and `radius`: `n_pairs` (ordered, at a distance above 0 and below the
        radius), `K`, `L` and `L_corrected`. With permutations, the 95% band `null_low` and `null_high` of
        `L_corrected`, and the two-sided `pvalue` and `fdr`.
    `.uns[key_added]["summary"]`
        A row per `sample`, `source` and `target`: `n_source`, `n_target`, and the `radius` and size (`deviation`) of
        the largest gap between `L_corrected` and the radius. With permutations, a `pvalue` and `fdr` over all radii.
    `.uns[key_added]["input"]`
        The sample column, the coordinates and their `unit`, if it is known.

    Examples
    --------
    >>> import cytostate as cs
    >>> adata = cs.datasets.tissue(3000, n_samples=1)
    >>> cs.tl.ripley(adata, "true_lineage")
    >>> summary = adata.uns["true_lineage_ripley"]["summary"]
    >>> summary.query("source == 'epithelial'")["deviation"].gt(0).tolist()
    [True, False, False]
    """
    params = serialize_params(locals())
    n_radii = check_count("n_radii", n_radii, maximum=10_000)
    n_permutations = check_count("n_permutations", n_permutations, minimum=0)
    container, executor = Container(data, mod), ThreadExecutor(n_jobs)
    inputs = SpatialInput.from_container(
        container, (key, neighbor_key), (mask_obs, mask_neighbors), sample_key, spatial_key
    )
    key_added = get_default_key(key, "ripley") if key_added is None else key_added
    writer = Writer(container, key_added, "ripley", copy=copy, parents=inputs.parents)
    inputs.check_memory("n_radii", n_radii, n_permutations, executor)
    max_radius = _choose_max_distance(inputs.coordinates) if max_distance is None else max_distance
    radii = check_positive("max_distance", max_radius) * np.arange(1, n_radii + 1) / n_radii
    points, rngs = inputs.coordinates.points, np.random.default_rng(rng).spawn(len(inputs.coordinates.samples))

    def analyze_sample(
        sample: SampleMarks, i: int, sample_executor: ThreadExecutor
    ) -> tuple[dict[str, Array], dict[str, Array]]:
        sample_points = points.take(sample.sources, axis=0), points.take(sample.targets, axis=0)
        pairs = count_pairs(
            sample_points, sample.source, sample.target, radii, n_permutations, rngs[i], sample_executor
        )
        curves, summary = _build_columns(pairs, radii)
        return curves, build_size_columns(sample) | summary

    table, summary = map(inputs.build_table, zip(*inputs.map_samples(analyze_sample, executor), strict=True))
    if not table["n_pairs"].any():
        raise InputError(f"No two cells of a sample lie within max_distance={max_radius:g}. Check it and sample_key.")
    return writer.write(Fields(uns=inputs.build_entry(table=table, summary=summary)), params)


def _choose_max_distance(coordinates: Coordinates) -> float:
    if coordinates.origin["unit"] == MICROMETRES:
        return _DEFAULT_MICROMETRES
    points = coordinates.points[coordinates.samples.codes == coordinates.samples.sizes.argmax()]
    spacing = estimate_cell_spacing(points[np.argsort(points[:, 0] + np.pi * points[:, 1])])  # order-invariant
    return float(f"{_DEFAULT_SPACINGS * spacing:.1g}")


def _build_columns(pairs: PairCounts, radii: Array) -> tuple[dict[str, Array], dict[str, Array]]:
    """Return the columns of the per-radius table and of the summary table."""
    k = pairs.counts[0] * pairs.per_pair[..., None]
    corrected = radii * np.sqrt(pairs.counts / np.where(pairs.expected > 0, pairs.expected, np.nan))
    curves = {"radius": radii, "n_pairs": pairs.counts[0], "K": k, "L": np.sqrt(k / np.pi), "L_corrected": corrected[0]}
    deviations = np.nan_to_num(corrected - radii)
    peak = np.abs(deviations[0]).argmax(axis=-1, keepdims=True)
    nan_offset = np.where(pairs.expected[..., -1:] > 0, 0, np.nan)
    summary = {
        "radius": radii[peak] + nan_offset,
        "deviation": np.take_along_axis(deviations[0], peak, axis=-1) + nan_offset,
    }
    if len(deviations) > 1:
        # Scale each radius by its RMS over the observed and permuted curves, which keeps the test exact.
        max_deviation = (np.abs(deviations) / np.sqrt(np.square(deviations).mean(axis=0) + 1e-300)).max(
            axis=-1, keepdims=True
        )
        summary["pvalue"] = compute_permutation_pvalue(max_deviation[0], max_deviation[1:]) + nan_offset
    return curves | summarize_permutations(corrected, radii), summary
