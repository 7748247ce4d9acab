"""Run ccD-CMD: embed the cells, fit the rings, assign pseudotime, and measure the coherence of each group."""

from dataclasses import asdict, dataclass

import numpy as np

from cytostate._numerics.blocks import Array
from cytostate._numerics.moments import Moments, compute_column_moments
from cytostate._numerics.parallel import ThreadExecutor
from cytostate._numerics.row_blocks import RowBlocks

from .coherence import bootstrap_coherence, compute_basic_interval, measure_coherence
from .embedding import CycleEmbedding, collect_group_profiles, embed_groups
from .exact import N_AXES
from .order import N_BINS, compute_angular_ranks, compute_explained_variance, orient_time
from .profiles import Form, compute_unit_profiles, find_outliers
from .ring import DISTANCE_UNIT, fit_ring

_MEASURES = (
    *("cfd", "iov", "center_x", "center_y", "radius", "radius_y", "relative_cfd", "eigenvalue_ratio"),
    *("variance_explained", "time_eigenvalue_ratio", "time_variance_explained", "orientation"),
)
INTERVAL_COLUMNS = ("cfd_low", "iov_low", "cfd_high", "iov_high")


@dataclass(frozen=True)
class CycleOptions:
    """Parameters of `analyze_cycle`."""

    form: Form
    time_form: Form
    joint: bool
    max_exact_cells: int  # larger groups use the landmark approximation in the absolute form
    min_cells: int
    ellipse: bool
    remove_outliers: bool
    n_bootstrap: int
    peaks: Array  # peak phase of each marker in [0, 1]; NaN if unknown


@dataclass(frozen=True)
class CycleResult:
    """Per-cell values (float32; NaN if not embedded) and per-group measures (NaN without an embedding)."""

    coordinates: Array
    angles: Array
    distances: Array
    time: Array
    n_cells: Array  # usable cells per group
    measures: dict[str, Array]


def analyze_cycle(
    markers: RowBlocks,
    groups: Array,
    n_groups: int,
    options: CycleOptions,
    rng: np.random.Generator,
    threads: ThreadExecutor,
) -> CycleResult:
    """Run ccD-CMD on dense blocks of shape (n_cells, n_markers); `groups` (n_cells,) holds the group codes."""
    profiles = markers.apply(compute_unit_profiles)
    is_usable = profiles.map_concat(_has_profile)
    if options.remove_outliers:
        _drop_outliers(profiles, _split_by_embedding(is_usable, groups, options), is_usable, threads)
    members = _split_by_embedding(is_usable, groups, options)
    n_rows = markers.shape[0]
    names = _MEASURES + (INTERVAL_COLUMNS if options.n_bootstrap else ())
    angles, distances, time = np.full((3, n_rows), np.nan, dtype=np.float32)
    cycle = CycleResult(
        np.full((n_rows, 2), np.nan, dtype=np.float32),
        angles,
        distances,
        time,
        n_cells=np.bincount(groups[is_usable], minlength=n_groups),
        measures={name: np.full(n_groups, np.nan) for name in names},
    )

    def embed_profiles(form: Form, n_axes: int) -> list[CycleEmbedding]:
        return embed_groups(
            profiles, members, form, max_exact_cells=options.max_exact_cells, n_axes=n_axes, rng=rng, threads=threads
        )

    coherence_mds = embed_profiles(options.form, N_AXES if options.n_bootstrap else 2)
    time_mds = coherence_mds if options.time_form == options.form else embed_profiles(options.time_form, 2)
    units = [
        _EmbeddingUnit(cells, np.arange(n_groups) if options.joint else groups[cells[:1]], *embeddings)
        for cells, *embeddings in zip(members, coherence_mds, time_mds, strict=True)
        if not any(embedding.is_flat for embedding in embeddings)
    ]
    if units:
        coherence_bins, time_bins = _fit_rings(cycle, units, groups, options, threads)
        _order_cells(cycle, units, markers, coherence_bins, time_bins, options)
    for unit in units if options.n_bootstrap else ():
        _add_intervals(cycle, unit, groups, options, rng, threads)
    return cycle


@dataclass(frozen=True)
class _EmbeddingUnit:
    """Cells that are embedded together."""

    cells: Array
    groups: Array  # codes of the groups in this embedding: one, or all if `joint`
    coherence_mds: CycleEmbedding
    time_mds: CycleEmbedding

    def get_group_codes(self, groups: Array) -> tuple[Array, int]:
        """Return each cell's index into `self.groups`, and the number of groups."""
        return groups[self.cells] - self.groups[0], len(self.groups)

    def record_measures(self, cycle: CycleResult, **measures: Array | float) -> None:
        for name, value in measures.items():
            cycle.measures[name][self.groups] = value


def _has_profile(block: Array) -> Array:
    return ~np.isnan(block[:, 0])


def _split_by_embedding(is_usable: Array, groups: Array, options: CycleOptions) -> list[Array]:
    """Return the cell indices of each embedding that has at least `options.min_cells` usable cells."""
    cells = np.flatnonzero(is_usable)
    members = [cells]
    if not options.joint and groups.any():
        codes = groups[cells]
        order = np.argsort(codes.astype(np.min_scalar_type(groups.max())), kind="stable")
        members = np.split(cells[order], np.cumsum(np.bincount(codes))[:-1])
    return [group_members for group_members in members if len(group_members) >= options.min_cells]


def _drop_outliers(profiles: RowBlocks, members: list[Array], is_usable: Array, threads: ThreadExecutor) -> None:
    for cells, group_profiles in zip(
        members, collect_group_profiles(profiles, members) if members else (), strict=True
    ):
        is_usable[cells[find_outliers(group_profiles, threads)]] = False


def _fit_rings(
    cycle: CycleResult, units: list[_EmbeddingUnit], groups: Array, options: CycleOptions, threads: ThreadExecutor
) -> Array:
    """Fit both rings of each embedding, fill `cycle`, and return the angular bin codes, shape (2, n_cells)."""
    bins = np.full((2, len(groups)), -1, dtype=np.int32)

    def fit_coherence_ring(index: int, unit: _EmbeddingUnit) -> None:
        points = unit.coherence_mds.coordinates[:, :2]
        ring = fit_ring(points, ellipse=options.ellipse)
        angles, distances = ring.project_points(points)
        cfd, iov = measure_coherence(angles, distances, *unit.get_group_codes(groups))
        unit.record_measures(cycle, cfd=cfd, iov=iov, relative_cfd=cfd / DISTANCE_UNIT / ring.radius, **asdict(ring))
        unit.record_measures(cycle, eigenvalue_ratio=unit.coherence_mds.eigenvalue_ratio)
        cycle.coordinates[unit.cells] = points
        cycle.angles[unit.cells], cycle.distances[unit.cells] = angles, distances
        bins[0, unit.cells] = index * N_BINS + (compute_angular_ranks(angles) * N_BINS).astype(np.int32)

    def fit_time_ring(index: int, unit: _EmbeddingUnit) -> None:
        points = unit.time_mds.coordinates[:, :2]
        cycle.time[unit.cells] = ranks = compute_angular_ranks(
            fit_ring(points, ellipse=options.ellipse).project_points(points)[0]
        )
        unit.record_measures(cycle, time_eigenvalue_ratio=unit.time_mds.eigenvalue_ratio)
        bins[1, unit.cells] = index * N_BINS + (ranks * N_BINS).astype(np.int32)

    tasks = [(step, index, unit) for index, unit in enumerate(units) for step in (fit_coherence_ring, fit_time_ring)]
    threads.map(lambda task: task[0](*task[1:]), tasks)
    return bins


def _order_cells(
    cycle: CycleResult,
    units: list[_EmbeddingUnit],
    markers: RowBlocks,
    coherence_bins: Array,
    time_bins: Array,
    options: CycleOptions,
) -> None:
    """Orient pseudotime, and record the variance of the profiles that each ring explains."""
    profiles, n_bins = markers.apply(compute_unit_profiles), len(units) * N_BINS
    coherence_moments, time_moments = (
        compute_column_moments(profiles, coherence_bins, n_bins),
        compute_column_moments(profiles, time_bins, n_bins),
    )
    marker_moments = compute_column_moments(markers, time_bins, n_bins)
    for index, unit in enumerate(units):
        direction, origin, confidence = orient_time(_slice_bins(marker_moments, index), options.peaks)
        time = direction * cycle.time[unit.cells] - np.float32(origin)
        time -= np.floor(time)
        cycle.time[unit.cells] = np.where(time < 1, time, 0)  # a tiny negative value rounds up to 1
        unit.record_measures(
            cycle,
            orientation=confidence,
            variance_explained=compute_explained_variance(_slice_bins(coherence_moments, index)),
            time_variance_explained=compute_explained_variance(_slice_bins(time_moments, index)),
        )


def _slice_bins(moments: Moments, index: int) -> Moments:
    return Moments(*(sums[index * N_BINS : (index + 1) * N_BINS] for sums in vars(moments).values()))


def _add_intervals(
    cycle: CycleResult,
    unit: _EmbeddingUnit,
    groups: Array,
    options: CycleOptions,
    rng: np.random.Generator,
    threads: ThreadExecutor,
) -> None:
    estimates = np.stack([cycle.measures[name][unit.groups] for name in ("cfd", "iov")])
    draws = bootstrap_coherence(
        unit.coherence_mds, *unit.get_group_codes(groups), options.n_bootstrap, options.ellipse, rng, threads
    )
    unit.record_measures(
        cycle, **dict(zip(INTERVAL_COLUMNS, compute_basic_interval(estimates, draws).reshape(4, -1), strict=True))
    )
