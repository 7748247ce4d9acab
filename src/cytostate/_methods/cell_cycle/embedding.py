"""Embed each group of cells: small groups exactly in memory, large groups by passes over the row blocks."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import partial

import numpy as np

from cytostate._numerics.blocks import Array
from cytostate._numerics.parallel import ThreadExecutor, map_by_task_size
from cytostate._numerics.row_blocks import RowBlocks

from .exact import compute_exact_mds
from .factored import (
    N_LANDMARKS,
    SUBSAMPLE_SIZE,
    EmbeddingMap,
    KernelFactorization,
    QuadraticFactorization,
    compute_feature_moments,
    fit_embedding_map,
    fit_landmarks,
)
from .profiles import Form

_CELLS_PER_TASK = 4096  # a larger group is split across threads
_MAX_CONCURRENT_GROUPS = 8  # a landmark fit holds about 100 MB


@dataclass(frozen=True)
class CycleEmbedding:
    """Coordinates of one group on the leading MDS axes, float32 of shape (n_cells, n_axes)."""

    coordinates: Array
    variances: Array  # eigenvalues per cell; negative where the distances are not Euclidean

    @property
    def eigenvalue_ratio(self) -> float:
        """Ratio of the third eigenvalue to the second. Near 1, the first two axes are not identifiable."""
        return float(max(self.variances[2], 0) / self.variances[1])

    @property
    def is_flat(self) -> bool:
        """Whether the embedding has rank below 2, as with only one or two distinct profiles."""
        return not self.variances[1] > max(1e-5 * self.variances[0], 1e-12)


def embed_groups(
    profiles: RowBlocks,
    members: Sequence[Array],
    form: Form,
    *,
    max_exact_cells: int,
    n_axes: int,
    rng: np.random.Generator,
    threads: ThreadExecutor,
) -> list[CycleEmbedding]:
    """Return the embedding of each group; `members` holds the sorted cell indices of each."""
    small = [i for i, cells in enumerate(members) if len(cells) <= max_exact_cells]
    large = [i for i, cells in enumerate(members) if len(cells) > max_exact_cells]
    embeddings: dict[int, CycleEmbedding] = {}
    if small:
        groups = collect_group_profiles(profiles, [members[i] for i in small])
        embeddings.update(zip(small, _embed_in_memory(groups, form, n_axes, threads), strict=True))
    if large:
        by_passes = _embed_by_passes(profiles, [members[i] for i in large], form, n_axes, rng, threads)
        embeddings.update(zip(large, by_passes, strict=True))
    return [embeddings[i] for i in range(len(members))]


def collect_group_profiles(profiles: RowBlocks, members: Sequence[Array]) -> list[Array]:
    """Load the profiles of each group into memory in one pass."""
    indices = np.sort(np.concatenate(members))
    collected = np.asarray(profiles.take(indices))
    return [collected[np.searchsorted(indices, cells)] for cells in members]


def _embed_in_memory(groups: Sequence[Array], form: Form, n_axes: int, threads: ThreadExecutor) -> list[CycleEmbedding]:
    def embed_group(group: int, group_threads: ThreadExecutor) -> CycleEmbedding:
        profiles = groups[group]
        if form == "absolute":
            coordinates, variances = compute_exact_mds(profiles, group_threads)
            return _fix_axis_signs(coordinates[:, :n_axes], variances)
        factors = QuadraticFactorization(profiles.shape[1])
        embedding_map = fit_embedding_map(factors, compute_feature_moments(profiles, factors), len(profiles), n_axes)
        return _fix_axis_signs(embedding_map.transform_profiles(profiles), embedding_map.variances)

    return map_by_task_size(embed_group, [len(profiles) > _CELLS_PER_TASK for profiles in groups], threads, "ccD-CMD")


def _embed_by_passes(
    profiles: RowBlocks,
    members: Sequence[Array],
    form: Form,
    n_axes: int,
    rng: np.random.Generator,
    threads: ThreadExecutor,
) -> list[CycleEmbedding]:
    factors: list[KernelFactorization] = [QuadraticFactorization(profiles.shape[1])] * len(members)
    if form == "absolute":
        sampled = [np.sort(rng.choice(cells, min(SUBSAMPLE_SIZE, len(cells)), replace=False)) for cells in members]
        samples = collect_group_profiles(profiles, sampled)
        initial = [rows[rng.choice(len(rows), min(N_LANDMARKS, len(rows)), replace=False)] for rows in samples]
        # A second pool overlaps the groups' serial eigendecompositions, while `threads` computes their products.
        group_threads = ThreadExecutor(min(threads.n_jobs, _MAX_CONCURRENT_GROUPS))
        factors = list(group_threads.run(partial(fit_landmarks, threads=threads), zip(samples, initial, strict=True)))
    codes = np.full(profiles.shape[0], -1, dtype=np.int32)
    for code, cells in enumerate(members):
        codes[cells] = code
    moments = profiles.map_sum(_compute_block_moments, factors, by_row=[codes])
    embedding_maps = [
        fit_embedding_map(f, m, len(cells), n_axes) for f, m, cells in zip(factors, moments, members, strict=True)
    ]
    coordinates = profiles.map_concat(_transform_block, embedding_maps, by_row=[codes])
    return [
        _fix_axis_signs(coordinates.take(cells, axis=0), embedding_map.variances)
        for cells, embedding_map in zip(members, embedding_maps, strict=True)
    ]


def _iterate_groups(codes: Array) -> Iterator[tuple[int, Array]]:
    for code in np.flatnonzero(np.bincount(codes + 1)[1:]):
        yield int(code), np.flatnonzero(codes == code)


def _compute_block_moments(block: Array, codes: Array, factors: Sequence[KernelFactorization]) -> Array:
    n_features = len(factors[0].signs)
    sums = np.zeros((len(factors), n_features + 1, n_features))
    for code, cells in _iterate_groups(codes):
        sums[code] = compute_feature_moments(block.take(cells, axis=0), factors[code])
    return sums


def _transform_block(block: Array, codes: Array, embedding_maps: Sequence[EmbeddingMap]) -> Array:
    coordinates = np.zeros((len(block), len(embedding_maps[0].offset)), dtype=np.float32)
    for code, cells in _iterate_groups(codes):
        coordinates[cells] = embedding_maps[code].transform_profiles(block.take(cells, axis=0))
    return coordinates


def _fix_axis_signs(coordinates: Array, variances: Array) -> CycleEmbedding:
    """Give each axis a positive skewness, so that the signs do not depend on the cell order."""
    skew = np.array([(axis * axis * axis).sum(dtype=np.float64) for axis in coordinates.T])
    signs = np.where(skew < 0, -1, 1).astype(np.float32)
    return CycleEmbedding(np.multiply(coordinates, signs, dtype=np.float32), variances)
