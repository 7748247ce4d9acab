"""Consensus over NMF runs: the programs that recur, by our rule or by the paper's."""

from dataclasses import dataclass, fields

import numpy as np

from cytostate._numerics.blocks import Array
from cytostate._numerics.matching import (
    compute_consensus,
    correlate_columns,
    find_recurring_groups,
    group_similar,
    normalize_columns,
)
from cytostate._numerics.parallel import ThreadExecutor

from .design import SHARED
from .presence import Presence, classify_presence, compute_specificity

MIN_SIMILARITY = 0.5
# Fractions of the runs. Weak shared programs compete for the same factors, so each appears in few runs.
_MIN_SHARED_SUPPORT, _MIN_CONTEXT_SUPPORT = 0.12, 0.24
# A baseline has nearly uniform usage; or moderately uniform usage and uncorrelated top genes.
_MAX_BASELINE_CV, _MAX_UNCORRELATED_BASELINE_CV, _MAX_BASELINE_CORRELATION = 0.7, 1.0, 0.15
PAPER_MIN_MEMBERS, _PAPER_HEIGHT_DIVISOR = 3, 1.5


@dataclass(frozen=True)
class Consensus:
    """Consensus programs with their held-out statistics. The last axis of every array runs over the programs."""

    programs: Array  # genes x programs, of unit length
    origins: Array  # the context, or SHARED, in whose factors the program was found most often
    baseline: Array
    support: Array  # the fraction of runs that found it
    measures: Array  # 3 x datasets x programs, from `measure_programs`
    n_cells: Array  # datasets x programs: the cells that at least one of its runs held out

    def select_programs(self, indices: Array) -> "Consensus":
        """Return the programs at `indices`."""
        return Consensus(*(getattr(self, field.name)[..., indices] for field in fields(self)))

    def append_programs(self, other: "Consensus") -> "Consensus":
        """Return these programs followed by those of `other`."""
        pairs = ((getattr(self, field.name), getattr(other, field.name)) for field in fields(self))
        return Consensus(*(np.concatenate(pair, axis=-1) for pair in pairs))

    def evaluate_presence(self) -> Presence:
        """Run the presence test."""
        return classify_presence(self.measures, self.n_cells, len(self.programs))


@dataclass(frozen=True)
class Candidates:
    """The programs of all runs with one design."""

    programs: Array  # genes x candidates
    factor_contexts: Array
    runs: Array
    usage_cv: Array
    measures: Array  # 3 x datasets x candidates, from `measure_programs`
    held_out: Array  # (datasets,): the fraction of `n_cells` that one run holds out
    n_cells: Array  # (datasets,)
    n_runs: int

    def average_groups(self, groups: list[Array], programs: Array | None = None, n_baselines: int = 0) -> Consensus:
        """Average each group of candidates, unless `programs` has the averages. The baselines are the last groups."""
        measures = np.zeros((3, len(self.n_cells), len(groups)))
        origins, n_runs = np.zeros((2, len(groups)), dtype=np.int64)
        for index, members in enumerate(groups):
            measures[..., index] = self.measures[..., members].mean(axis=-1)
            origins[index] = np.bincount(self.factor_contexts[members] - SHARED).argmax() + SHARED
            n_runs[index] = len(np.unique(self.runs[members]))
        n_cells = self.n_cells[:, None] * (1 - (1 - self.held_out[:, None]) ** n_runs)
        programs = compute_consensus(self.programs, groups) if programs is None else programs
        baseline = np.arange(len(groups)) >= len(groups) - n_baselines
        return Consensus(programs, origins, baseline, n_runs / self.n_runs, measures, n_cells)


def find_validated_consensus(candidates: Candidates, mean: Array, threads: ThreadExecutor) -> tuple[Consensus, int]:
    """Cluster each context's candidates, keep the clusters that held-out cells confirm, and merge duplicates.

    Also return the number of clusters that were not confirmed.
    """
    tasks = [(candidates, context) for context in np.unique(candidates.factor_contexts)]
    groups = [members for context_groups in threads.run(_group_candidates, tasks) for members in context_groups]
    averages = candidates.average_groups(groups)
    presence = averages.evaluate_presence()
    baseline = _find_baseline(candidates, groups, presence)
    confirmed = np.setdiff1d(np.flatnonzero(presence.confirmed), baseline)
    scores = compute_specificity(averages.programs[:, confirmed], mean)
    labels = group_similar(correlate_columns(scores, scores), MIN_SIMILARITY)
    merged = [np.concatenate([groups[i] for i in confirmed[labels == label]]) for label in np.unique(labels)]
    consensus = candidates.average_groups(merged + [groups[i] for i in baseline], n_baselines=len(baseline))
    return consensus, len(groups) - len(confirmed) - len(baseline)


def find_paper_consensus(candidates: Candidates) -> Consensus:
    """Apply the consensus of Tooley et al. (2024) to the shared programs, and to those of each context."""
    groups = []
    for context in np.unique(candidates.factor_contexts):
        indices = np.flatnonzero(candidates.factor_contexts == context)
        groups += [indices[members] for members in cluster_by_distance(candidates.programs[:, indices])]
    scaled = candidates.programs / candidates.programs.max(axis=0)
    means = np.array([scaled[:, members].mean(axis=1) for members in groups]).reshape(-1, len(scaled)).T
    return candidates.average_groups(groups, normalize_columns(means))


def cluster_by_distance(programs: Array) -> list[Array]:
    """Cluster the unnormalized columns of `programs` by complete linkage, and return the clusters of 3 or more."""
    from scipy.cluster.hierarchy import fcluster, linkage

    if programs.shape[1] < PAPER_MIN_MEMBERS:
        return []
    tree = linkage(programs.T, "complete")
    labels = fcluster(tree, tree[-1, 2] / _PAPER_HEIGHT_DIVISOR, "distance")
    return [np.flatnonzero(labels == label) for label in np.flatnonzero(np.bincount(labels) >= PAPER_MIN_MEMBERS)]


def _group_candidates(candidates: Candidates, context: int) -> list[Array]:
    indices = np.flatnonzero(candidates.factor_contexts == context)
    programs = normalize_columns(candidates.programs[:, indices], center=True)
    min_support = _MIN_SHARED_SUPPORT if context == SHARED else _MIN_CONTEXT_SUPPORT
    min_runs = max(round(candidates.n_runs * min_support), min(candidates.n_runs, 2))
    recurring = find_recurring_groups(programs.T @ programs, candidates.runs[indices], MIN_SIMILARITY, min_runs)
    return [indices[members] for members in recurring]


def _find_baseline(candidates: Candidates, groups: list[Array], presence: Presence) -> Array:
    """Return the index of the shared group with the most uniform usage, or no index if it is not uniform enough."""
    usage_cv = np.array([np.median(candidates.usage_cv[members]) for members in groups])
    shared = np.array([candidates.factor_contexts[members[0]] == SHARED for members in groups], dtype=bool)
    # Pooled over the datasets: their maximum would grow with their number.
    correlation = candidates.n_cells @ presence.correlation / candidates.n_cells.sum()
    max_cv = np.where(correlation < _MAX_BASELINE_CORRELATION, _MAX_UNCORRELATED_BASELINE_CV, _MAX_BASELINE_CV)
    most_uniform = np.flatnonzero(shared)[np.argsort(usage_cv[shared])[:1]]
    return most_uniform[usage_cv[most_uniform] < max_cv[most_uniform]]
