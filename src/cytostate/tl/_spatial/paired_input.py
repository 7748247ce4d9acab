"""Input and output shared by the tools that relate the observations of two modalities in space."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Literal

import numpy as np
import pandas as pd
from scipy import sparse

from cytostate._data.container import Container
from cytostate._domain.coordinates import Coordinates, align_element_centroids, read_coordinates, read_instances
from cytostate._errors import InputError
from cytostate._messages import logger
from cytostate._methods.spatial.colocalization import MIN_OBSERVATIONS, Correlations, compute_pvalues
from cytostate._methods.spatial.neighborhood import build_neighbor_graph
from cytostate._numerics.blocks import Array
from cytostate._numerics.parallel import ThreadExecutor
from cytostate._numerics.statistics import compute_fdr
from cytostate._validation import check_count

from .spatial_input import MAX_NEIGHBORS

DEFAULT_NEIGHBORS = 10


@dataclass(frozen=True)
class SpatialPairing:
    """The source observations, and the target observations that are in or around each of them."""

    coordinates: Coordinates  # of the selected source observations
    averaging: sparse.csr_array  # (n_source, n_target) over the selected observations; an unpaired row is empty
    n_neighbors: int  # 0 if each observation is paired with itself

    def iter_samples(self) -> Iterator[tuple[str, Array]]:
        """Yield the name and the paired source rows of each sample that has enough of them for a test."""
        is_paired, samples = np.diff(self.averaging.indptr) > 0, self.coordinates.samples
        rows = [members[is_paired[members]] for members in samples.get_member_indices()]
        if max(map(len, rows)) < MIN_OBSERVATIONS:
            raise InputError(
                f"No sample has {MIN_OBSERVATIONS} observations with values on both sides. "
                "Check sample_key and mask_obs, or pass n_neighbors to pair observations with their neighbours."
            )
        return ((name, part) for name, part in zip(samples.labels, rows, strict=True) if len(part) >= MIN_OBSERVATIONS)


def pair_observations(
    containers: tuple[Container, Container],
    masks: tuple[Array, Array],
    n_neighbors: int | None,
    sample_key: str | None,
    spatial_key: str,
    executor: ThreadExecutor,
) -> SpatialPairing:
    """Pair the (source, target) observations in `masks`: by name if `n_neighbors` is 0, and else by distance.

    By default, they are paired by name if most of the smaller side is also on the other side.
    """
    source, target = containers
    coordinates = read_coordinates(source, masks[0], sample_key, spatial_key)
    counterparts = _find_counterparts(source, target, masks)
    is_shared, n_source, n_target = counterparts >= 0, int(masks[0].sum()), int(masks[1].sum())
    if n_neighbors is None:
        n_neighbors = 0 if 2 * is_shared.sum() > min(n_source, n_target) else DEFAULT_NEIGHBORS
        logger.info("Using n_neighbors=%d.", n_neighbors)
    if check_count("n_neighbors", n_neighbors, minimum=0, maximum=MAX_NEIGHBORS) == 0:
        entries = np.ones(is_shared.sum(), np.float32), (np.flatnonzero(is_shared), counterparts[is_shared])
        return SpatialPairing(coordinates, sparse.csr_array(entries, (n_source, n_target)), 0)

    # One point per observation, so that a shared one is not its own neighbour: the targets, then the other sources.
    target_points, target_samples = _locate_targets(containers, masks, coordinates, spatial_key)
    source_points = np.where(is_shared, counterparts, n_target + np.cumsum(~is_shared) - 1)
    points = np.vstack([target_points, coordinates.points[~is_shared]])
    sample_codes = np.append(target_samples, coordinates.samples.codes[~is_shared])
    samples = [np.flatnonzero(sample_codes == code) for code in range(len(coordinates.samples))]
    is_source, is_target = np.isin(np.arange(len(points)), source_points), np.arange(len(points)) < n_target
    graph = build_neighbor_graph(points, samples, is_source, is_target, n_neighbors, executor)
    return SpatialPairing(coordinates, graph[source_points][:, :n_target], n_neighbors)


def build_effect_tables(
    labels: pd.DataFrame,
    sample_names: Sequence[str],
    results: Sequence[Correlations],
    alternative: Literal["two-sided", "greater"],
) -> dict[str, pd.DataFrame]:
    """Return the `table` over all samples, by descending effect, and the table of `samples`.

    `labels` has a row for each entry of a flattened result. Entries that are undefined in every sample are left out.
    """
    effects = np.array([result.effect.ravel() for result in results])
    n_effective = np.array([result.n_effective.ravel() for result in results])
    if not (is_defined := np.isfinite(effects).any(axis=0)).any():
        raise InputError("No pair of variables varies within a sample. Check sample_key and mask_obs.")
    labels, effects, n_effective = labels[is_defined], effects[:, is_defined], n_effective[:, is_defined]
    skewness = np.array([result.skewness.ravel() for result in results])[:, is_defined]
    pvalues = compute_pvalues(effects, n_effective, skewness, alternative)
    table = labels.assign(
        effect=np.nanmean(effects, axis=0),
        pvalue=pvalues,
        fdr=compute_fdr(pvalues),
        n_samples=np.isfinite(effects).sum(axis=0),
    )
    samples = labels.iloc[np.tile(np.arange(len(labels)), len(results))].assign(
        effect=effects.ravel(),
        pvalue=compute_pvalues(effects[None], n_effective[None], skewness[None], alternative).ravel(),
        n_effective=n_effective.ravel(),
    )
    samples.insert(0, "sample", pd.Categorical(np.repeat(sample_names, len(labels)), sample_names))
    return {
        "table": table.sort_values("effect", ascending=False, kind="stable", ignore_index=True),
        "samples": samples.dropna(subset="effect").reset_index(drop=True),
    }


def _locate_targets(
    containers: tuple[Container, Container], masks: tuple[Array, Array], coordinates: Coordinates, spatial_key: str
) -> tuple[Array, Array]:
    """Return the points of the selected targets in the source's `coordinates`, and their sample codes there, or -1."""
    source, target = containers
    source_instances, target_instances = read_instances(source), read_instances(target)
    if source_instances is not None and target_instances is not None:
        elements = {*source_instances[masks[0]].unique(0)}, {*target_instances[masks[1]].unique(0)}
        if elements[0] != elements[1] and len(elements[0]) == len(elements[1]) == len(coordinates.samples) == 1:
            points = align_element_centroids(target, masks[1], source, masks[0], coordinates.points)
            return points, np.zeros(len(points), dtype=np.int64)
    targets = read_coordinates(target, masks[1], coordinates.origin["sample_key"], spatial_key)
    return targets.points, pd.Index(coordinates.samples.labels).get_indexer(targets.samples.labels)[
        targets.samples.codes
    ]


def _find_counterparts(source: Container, target: Container, masks: tuple[Array, Array]) -> Array:
    """Return the index of each selected source observation among the selected targets, or -1."""
    source_names, target_names = source.adata.obs_names, target.adata.obs_names
    # The tables of a SpatialData may name unrelated observations alike: "0", "1" and so on.
    source_instances, target_instances = read_instances(source), read_instances(target)
    if source_instances is not None and target_instances is not None:
        source_names, target_names = source_instances, target_instances
    if source_names.equals(target_names):
        return np.where(masks[1], np.cumsum(masks[1]) - 1, -1)[masks[0]]
    if not target_names.is_unique:
        raise InputError("The modalities cannot be aligned, since names repeat. Call .obs_names_make_unique() first.")
    return target_names[masks[1]].get_indexer(source_names[masks[0]])
