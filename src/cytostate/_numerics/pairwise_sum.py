"""Summation of per-block results along a fixed binary tree, so that the workers can do it in any order."""

import threading
from collections.abc import Iterable
from typing import Any, TypeAlias

import numpy as np

# The sums of complete subtrees by (level, index). Subtree (level, index) holds the terms i with i >> level == index.
PartialSums: TypeAlias = dict[tuple[int, int], Any]


class PairwiseSum:
    """A thread-safe sum of numbers, arrays or tuples of them, in 64-bit precision.

    The result depends on the indices of the terms alone, not on the order or the process in which they are added.
    """

    def __init__(self) -> None:
        self.partial_sums: PartialSums = {}
        self._lock = threading.Lock()

    def add_term(self, term: Any, index: int, level: int = 0) -> None:
        """Add term number `index`, or with `level` the sum of a subtree. `term` is not mutated."""
        is_owned = False
        while True:
            with self._lock:
                if (level, index ^ 1) not in self.partial_sums:
                    self.partial_sums[level, index] = term
                    return
                sibling = self.partial_sums.pop((level, index ^ 1))
            term, is_owned = _add_terms(term, sibling, in_place=is_owned), True
            level, index = level + 1, index // 2

    def compute_total(self) -> Any:
        """Return the sum of all terms, whose indices must be consecutive from 0."""
        total, *larger = (self.partial_sums[node] for node in sorted(self.partial_sums))
        for i, term in enumerate(larger):
            total = _add_terms(total, term, in_place=i > 0)
        return total if larger or (0, 0) not in self.partial_sums else _add_terms(total, 0, in_place=False)


def merge_partial_sums(parts: Iterable[PartialSums]) -> PairwiseSum:
    """Return the sum of the disjoint terms of several `PairwiseSum.partial_sums`."""
    merged = PairwiseSum()
    for part in parts:
        for (level, index), term in part.items():
            merged.add_term(term, index, level)
    return merged


def _add_terms(left: Any, right: Any, *, in_place: bool) -> Any:
    if isinstance(left, tuple):
        rights = right if isinstance(right, tuple) else (right,) * len(left)
        return tuple(_add_terms(a, b, in_place=in_place) for a, b in zip(left, rights, strict=True))
    return np.add(left, right, out=left if in_place and np.ndim(left) else None, dtype=np.result_type(left, np.int64))
