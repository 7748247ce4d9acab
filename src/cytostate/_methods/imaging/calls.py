"""Label cells from their normalized markers: lineage by rules, and the multivariate proliferation index (MPI)."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import reduce

import numpy as np

from cytostate._numerics.blocks import Array
from cytostate._numerics.jit import jit_kernel

_N_GATE_SHIFTS = 200


@dataclass(frozen=True)
class Rule:
    """A conjunction of markers that assigns the class `code`."""

    code: int
    positive: Sequence[int]  # columns that must be above 0
    negative: Sequence[int]  # columns that must not
    refinements: Sequence[int] = ()  # indices of more specific rules, which take precedence where they match


def call_lineage(block: Array, rules: Sequence[Rule], n_classes: int, margin: float) -> tuple[Array, Array]:
    """Return the class codes (n_cells,) and the class scores (n_cells, n_classes) of a block of markers.

    The code is `n_classes` if no rule matches, `n_classes + 1` if two classes score within `margin`, and -1 if a
    marker of the rules is missing.
    """
    columns = {j: np.ascontiguousarray(block[:, j]) for rule in rules for j in (*rule.positive, *rule.negative)}
    rule_scores = [
        reduce(
            np.multiply,
            (columns[j] <= 0 for j in rule.negative),
            reduce(np.minimum, (columns[j] for j in rule.positive)),
        )
        for rule in rules
    ]
    scores = np.zeros((n_classes, len(block)), dtype=np.float32)
    for rule, score in zip(rules, rule_scores, strict=True):
        unrefined = reduce(np.multiply, (rule_scores[i] <= 0 for i in rule.refinements), score)
        np.maximum(scores[rule.code], unrefined, out=scores[rule.code])
    best, second = np.zeros((2, len(block)), dtype=np.float32)
    codes = np.full(len(block), n_classes, dtype=np.int16)
    for code, score in enumerate(scores):
        codes += (score > best) * (code - codes)
        second, best = np.maximum(second, np.minimum(best, score)), np.maximum(best, score)
    codes[(second > 0) & (second >= (1 - margin) * best)] = n_classes + 1
    is_missing = ~reduce(np.logical_and, map(np.isfinite, columns.values()))
    codes[is_missing], scores[:, is_missing] = -1, np.nan
    return codes, scores.T


def call_mpi(block: Array, n_proliferation: int, thresholds: Array, ki67: int) -> tuple[Array, Array, Array]:
    """Return each cell's MPI plus 1 (-1 if a value is missing), its two scores, and whether column `ki67` is positive.

    The proliferation markers are the first `n_proliferation` columns of `block`, and the arrest markers the others.
    `thresholds` holds the thresholds of the proliferation score and of the arrest score.
    """
    codes, scores = _classify_cells(block, np.zeros(block.shape[1], dtype=np.float32), n_proliferation, thresholds)
    return codes, scores, (block[:, ki67] > 0) & (codes >= 0)


def simulate_gate_shifts(values: Array, n_proliferation: int, thresholds: Array, ki67: int, gate_sd: float) -> Array:
    """Return the 2.5th and 97.5th percentile of the change in the MPI and Ki-67 fractions, shape (2, 4).

    Each gate is shifted by independent normal noise (Gaglia et al. 2022, Extended Data Fig. 1h-j). `values` has shape
    (n_cells, n_markers) and is finite. The shifts are the same for every sample.
    """
    shifts = np.random.default_rng(0).normal(0, gate_sd, (_N_GATE_SHIFTS + 1, values.shape[1])).astype(np.float32)
    shifts[0] = 0
    counts = np.array(
        [
            [
                *np.bincount(_classify_cells(values, shift, n_proliferation, thresholds)[0], minlength=3),
                np.count_nonzero(values[:, ki67] > shift[ki67]),
            ]
            for shift in shifts
        ]
    )
    return np.quantile(counts[1:] - counts[0], [0.025, 0.975], axis=0) / max(len(values), 1)


@jit_kernel
def _classify_cells(block: Array, shifts: Array, n_proliferation: int, thresholds: Array) -> tuple[Array, Array]:
    codes = np.empty(block.shape[0], dtype=np.int8)
    scores = np.empty((block.shape[0], 2), dtype=np.float32)
    for i in range(block.shape[0]):
        total, minimum, arrest, checksum = np.float32(0), np.float32(np.inf), np.float32(-np.inf), np.float32(0)
        for j in range(block.shape[1]):
            value = block[i, j] - shifts[j]
            checksum += value
            if j < n_proliferation:
                total, minimum = total + value, min(minimum, value)
            else:
                arrest = max(arrest, value)
        proliferation = total - minimum if n_proliferation > 2 else total / np.float32(n_proliferation)
        is_valid = abs(checksum) < np.inf
        codes[i] = (arrest <= thresholds[1]) * (1 + (proliferation > thresholds[0])) if is_valid else -1
        scores[i, 0] = proliferation if is_valid else np.nan
        scores[i, 1] = arrest if is_valid and arrest > -np.inf else np.nan
    return codes, scores
