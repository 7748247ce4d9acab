"""GMDF from row blocks to programs and usages. The data are read twice here, however many runs there are."""

from dataclasses import dataclass, replace
from typing import Literal

import numpy as np
from scipy import sparse

from cytostate._errors import InputError
from cytostate._messages import track_progress
from cytostate._numerics.blocks import Array
from cytostate._numerics.moments import compute_column_moments
from cytostate._numerics.parallel import ThreadExecutor
from cytostate._numerics.row_blocks import RowBlocks

from .consensus import Candidates, Consensus, find_paper_consensus, find_validated_consensus
from .design import PARTIAL, SHARED, Design
from .nmf import NmfRun, run_nmf
from .presence import Presence, assign_scope, compute_specificity, find_nonredundant, measure_programs
from .rank import HIGH_RANK_TOLERANCE, MAX_RANK, combine_ranks, estimate_residual_rank, solve_usages
from .sampling import POOL_RUNS, Strata
from .scaling import build_column_index_map, scale_cells
from .usages import compute_row_squares, fit_all_cells

_HELD_OUT_CELLS = 400
_MAX_RANK_CELLS = 5000


@dataclass(frozen=True)
class CellPool:
    """The scaled cells, in memory, from which all runs draw."""

    scaled: sparse.csr_array
    datasets: Array
    strata: Strata
    squares: Array
    mean: Array
    units: Array  # datasets x genes: factors that put the scaled values of all datasets on one scale


@dataclass(frozen=True)
class GmdfFit:
    """The consensus on the selected genes, extended to all cells and genes."""

    consensus: Consensus
    presence: Presence
    scopes: Array  # (programs,): SHARED, PARTIAL or a context
    scope_mask: Array  # datasets x programs: whether the dataset is in the program's scope
    usages: Array  # cells x programs
    loadings: Array  # all genes x programs
    scores: Array  # like `loadings`; ranks the genes
    runs: list[NmfRun]
    n_unconfirmed: int  # programs that recurred, but are present in no dataset


def draw_pool(
    rows: RowBlocks,
    datasets: Array,
    samples: Array,
    factors: Array,
    selected: Array,
    limit: int,
    rng: np.random.Generator,
    threads: ThreadExecutor,
) -> CellPool:
    """Read enough cells for runs that take up to `limit` from each dataset."""
    cells = Strata(datasets, samples).draw_cells(POOL_RUNS * limit, rng, fraction=1)
    pool_datasets = np.full(len(datasets), -1)
    pool_datasets[cells] = datasets[cells]
    selected_factors = np.ascontiguousarray(factors[:, selected])
    scaled = rows.map_concat(
        scale_cells, selected_factors, build_column_index_map(selected, rows.shape[1]), by_row=[pool_datasets]
    )
    blocks = RowBlocks.from_matrix(scaled, threads)
    squares, mean = blocks.map_concat(compute_row_squares), compute_column_moments(blocks).mean
    units = selected_factors.min(axis=0) / selected_factors
    return CellPool(scaled, datasets[cells], Strata(datasets[cells], samples[cells]), squares, mean, units)


def fit_programs(
    rows: RowBlocks,
    datasets: Array,
    samples: Array,
    factors: Array,
    selected: Array,
    design: Design,
    *,
    rule: Literal["validated", "paper"],
    auto_rank: bool,
    n_runs: int,
    cells_per_dataset: int,
    rng: np.random.Generator,
    threads: ThreadExecutor,
) -> GmdfFit:
    """Factorize `n_runs` subsamples, take the consensus by `rule`, and extend it to all cells and genes.

    With `auto_rank`, if the residuals of that consensus are correlated, half as many runs again use a higher rank.
    """
    pool = draw_pool(rows, datasets, samples, factors, selected, cells_per_dataset, rng, threads)
    design = replace(design, paper_solver=rule == "paper")
    candidates, runs = _collect_candidates(pool, design, cells_per_dataset, rng.spawn(n_runs), threads)
    if rule == "paper":
        consensus, n_unconfirmed = find_paper_consensus(candidates), 0
    else:
        consensus, n_unconfirmed = find_validated_consensus(candidates, pool.mean, threads)
    if auto_rank:
        cells = np.sort(rng.permutation(len(pool.datasets))[:_MAX_RANK_CELLS])
        sample = RowBlocks.from_matrix(pool.scaled[cells], threads)
        usages = sample.map_concat(solve_usages, consensus.programs)
        if residual_rank := estimate_residual_rank(sample, pool.datasets[cells], usages, rng):
            # Weak programs need spare factors, since abundant cell types take several each.
            n_shared = runs[0].n_shared - 1
            high_design = design.add_shared_factors(min(2 * (n_shared + residual_rank), MAX_RANK) - n_shared)
            high_design = replace(high_design, tolerance=HIGH_RANK_TOLERANCE)
            streams = rng.spawn((n_runs + 1) // 2)
            candidates, high_runs = _collect_candidates(pool, high_design, cells_per_dataset, streams, threads)
            consensus = combine_ranks(consensus, find_validated_consensus(candidates, pool.mean, threads)[0], sample)
            runs += high_runs
    if rule == "validated":
        consensus = _drop_redundant(consensus, pool, cells_per_dataset, rng, threads)
    del pool, candidates
    if len(consensus.support) == 0:
        raise InputError(
            "No program recurred across runs and was confirmed in held-out cells. "
            "The datasets may be too small, or their genes may be uncorrelated. Pass more cells or other genes."
        )

    scopes, presence = consensus.origins.copy(), consensus.evaluate_presence()
    if rule == "validated":
        for index in np.flatnonzero(~consensus.baseline):
            scopes[index] = assign_scope(presence, int(index), scopes[index], design)
    order = np.lexsort(
        (-presence.correlation.max(axis=0), -consensus.support, scopes, scopes == PARTIAL, consensus.baseline)
    )
    consensus, scopes = consensus.select_programs(order), scopes[order]
    presence = consensus.evaluate_presence()
    context_mask = design.get_active_mask(np.maximum(scopes, SHARED))
    scope_mask = np.where(scopes == PARTIAL, presence.present | ~presence.decided, context_mask)

    active_mask = scope_mask if rule == "paper" else np.ones_like(scope_mask)
    usages, loadings, mean = fit_all_cells(rows, datasets, factors, selected, consensus.programs, active_mask)
    scores = np.where(consensus.baseline, loadings, compute_specificity(loadings, mean))
    if rule == "paper":  # the paper ranks the selected genes by their consensus loading
        scores = np.zeros_like(loadings)
        scores[selected] = consensus.programs
    return GmdfFit(consensus, presence, scopes, scope_mask, usages, loadings, scores, runs, n_unconfirmed)


def _collect_candidates(
    pool: CellPool, design: Design, limit: int, streams: list[np.random.Generator], threads: ThreadExecutor
) -> tuple[Candidates, list[NmfRun]]:
    """Factorize one subsample per random stream."""
    results = threads.run(_run_and_validate, [(pool, design, limit, stream) for stream in streams])
    runs, measures, n_held_out = zip(*track_progress(results, "GMDF runs", len(streams)), strict=True)
    n_cells = np.bincount(pool.datasets)
    candidates = Candidates(
        programs=np.hstack([run.programs for run in runs]),
        factor_contexts=np.concatenate([run.factor_contexts for run in runs]),
        runs=np.repeat(np.arange(len(runs)), [len(run.factor_contexts) for run in runs]),
        usage_cv=np.concatenate([run.usage_cv for run in runs]),
        measures=np.concatenate(measures, axis=-1),
        held_out=np.mean(n_held_out, axis=0) / n_cells,
        n_cells=n_cells,
        n_runs=len(runs),
    )
    return candidates, list(runs)


def _drop_redundant(
    consensus: Consensus, pool: CellPool, limit: int, rng: np.random.Generator, threads: ThreadExecutor
) -> Consensus:
    cells = pool.strata.draw_cells(limit, rng, fraction=1)
    cells_by_dataset = [cells[pool.datasets[cells] == dataset] for dataset in range(len(pool.units))]
    tested = consensus.select_programs(~consensus.baseline)
    mask = find_nonredundant(
        pool.scaled, cells_by_dataset, tested.programs, pool.mean, tested.evaluate_presence(), threads
    )
    return tested.select_programs(mask).append_programs(consensus.select_programs(consensus.baseline))


def _run_and_validate(
    pool: CellPool, design: Design, limit: int, rng: np.random.Generator
) -> tuple[NmfRun, Array, list[int]]:
    """Return a run, the statistics of its programs in held-out cells, and the held-out cell counts."""
    cells = pool.strata.draw_cells(limit, rng)
    run = run_nmf(pool.scaled, pool.squares, cells, pool.datasets, design, rng)
    rest = rng.permutation(np.delete(np.arange(len(pool.datasets)), cells))
    datasets = pool.datasets[rest]
    held_out = [rest[datasets == dataset][:_HELD_OUT_CELLS] for dataset in range(len(design.membership))]
    measures = measure_programs(pool.scaled, held_out, run.programs, pool.mean, pool.units)
    return run, measures, [len(part) for part in held_out]
