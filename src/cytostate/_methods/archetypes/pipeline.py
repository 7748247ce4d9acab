"""Archetypal analysis of an array of cells: subsampling, choice of k, fit and affinities."""

from dataclasses import dataclass

import numpy as np

from cytostate._numerics.blocks import Array
from cytostate._numerics.parallel import ThreadExecutor

from .fit import ArchetypeFit, ModelKind, compute_affinities_and_errors, fit_archetype_model
from .selection import ArchetypeCountSelection, select_archetype_count
from .subsample import draw_training_subsample


@dataclass(frozen=True)
class ArchetypeAnalysis:
    """A fit and its values for all cells."""

    fit: ArchetypeFit
    selection: ArchetypeCountSelection | None  # None if there was one candidate
    affinities: Array  # (n_cells, k), float32
    is_outlier: Array  # (n_cells,)
    variance_explained: float


def run_archetype_analysis(
    points: Array,
    is_usable: Array,
    candidates: list[int],
    *,
    model: ModelKind,
    drop_outliers: bool,
    device: str | None,
    rng: np.random.Generator,
    threads: ThreadExecutor,
) -> ArchetypeAnalysis:
    """Fit archetypes to the usable rows of the (n_cells, n_dims) `points`, and compute the affinities of all rows."""
    sample, is_outlier = draw_training_subsample(points, is_usable, drop_outliers, rng, threads)
    # A separate random stream makes the fit identical to that of a call with the selected k.
    selection = select_archetype_count(sample, candidates, rng.spawn(1)[0], device) if len(candidates) > 1 else None
    fit = fit_archetype_model(sample, candidates[0] if selection is None else selection.selected, model, rng, device)
    affinities, errors = compute_affinities_and_errors(fit.simplex, points, threads)
    variance_explained = 1 - float(np.square(errors[~is_outlier]).mean(dtype=np.float64))
    return ArchetypeAnalysis(fit, selection, affinities, is_outlier, variance_explained)
