"""Selection of the number of components by stability across subsamples."""

from collections.abc import Callable, Sequence
from itertools import combinations

import numpy as np
import pandas as pd

from cytostate._messages import track_progress
from cytostate._numerics.blocks import Array
from cytostate._numerics.matching import correlate_columns, match_columns
from cytostate._numerics.parallel import ThreadExecutor

MIN_STABILITY = 0.97
SUBSET_FRACTION = 0.8
SUBSET_STARTS = 3
SUBSET_TOLERANCE = 1e-8
_N_SUBSETS = 3
_MIN_ELBOW_RATIO = 2.5
_MIN_VARIANCE_FRACTION = 0.005  # in clean data, artefacts far smaller than this are stable too

# (row indices, k, generator) -> profiles (k, n_genes), and the proportions of all samples (n_samples, k)
SubsetFit = Callable[[Array, int, np.random.Generator], tuple[Array, Array]]


def select_n_components(
    fit: SubsetFit, values: Array, candidates: Sequence[int], rng: np.random.Generator, executor: ThreadExecutor
) -> tuple[int, pd.DataFrame | None]:
    """Return the largest stable candidate, or else the most stable one, and the table of all if there are several."""
    if len(candidates) == 1:
        return candidates[0], None
    size = round(SUBSET_FRACTION * len(values))
    subsets = [np.sort(rng.choice(len(values), size, replace=False)) for _ in range(_N_SUBSETS)]
    tasks = [(rows, k, rng.spawn(1)[0]) for k in candidates for rows in subsets]
    # The slowest fits start first, so that the threads finish together.
    fits = list(track_progress(executor.run(fit, tasks[::-1]), "Selecting the number of components", len(tasks)))[::-1]
    agreement = np.array([_compute_min_agreement(fits[i : i + _N_SUBSETS]) for i in range(0, len(fits), _N_SUBSETS)])
    stability = agreement.min(axis=1)
    added_variance, next_variance = _compute_added_variance(values, np.array([candidates, np.add(candidates, 1)]))
    is_substantial = added_variance >= min(_MIN_VARIANCE_FRACTION, added_variance[0])
    elbow_ratios = is_substantial * added_variance / np.maximum(next_variance, 1e-12)
    # Too few components can be stable as well, by merging the same types each time.
    is_past_elbow = np.arange(len(candidates)) >= (
        elbow_ratios.argmax() if elbow_ratios.max() >= _MIN_ELBOW_RATIO else 0
    )
    eligible = np.where(is_substantial & is_past_elbow, stability, -np.inf)
    stable = np.flatnonzero(eligible >= MIN_STABILITY)
    selected = candidates[int(stable[-1] if len(stable) else eligible.argmax())]
    table = {"k": candidates, "stability": stability, "proportions_r": agreement[:, 0], "profiles_r": agreement[:, 1]}
    return selected, pd.DataFrame(table | {"added_variance": added_variance, "chosen": np.equal(candidates, selected)})


def _compute_added_variance(values: Array, counts: Array) -> Array:
    """Return the fraction of variance on principal axis k - 1, which component k adds, for each k in `counts`."""
    centred = values - values.mean(axis=0)
    gram = centred @ centred.T if len(values) < values.shape[1] else centred.T @ centred
    variances = np.linalg.eigvalsh(gram)[::-1].clip(0)
    return np.append(variances / (variances.sum() or 1), 0).take(counts - 2, mode="clip")


def _compute_min_agreement(fits: list[tuple[Array, Array]]) -> Array:
    """Return the minimum correlation of matched proportions, and of matched profiles, over all pairs of `fits`."""
    minima = []
    for (profiles, proportions), (other_profiles, other_proportions) in combinations(fits, 2):
        matches, profiles_r = match_columns(profiles.T, other_profiles.T)
        proportions_r = correlate_columns(proportions, other_proportions[:, matches]).diagonal()
        minima.append((proportions_r.min(), profiles_r.min()))
    return np.min(minima, axis=0)
