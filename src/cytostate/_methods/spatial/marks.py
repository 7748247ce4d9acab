"""Marks of a point pattern (class labels or numeric features), and their permutations."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from cytostate._numerics.blocks import Array


@dataclass(frozen=True)
class Marks:
    """Class codes of shape (n_cells,) and dtype uint8, or numeric features of shape (n_cells, n_columns)."""

    values: Array
    n_columns: int

    @property
    def is_categorical(self) -> bool:
        """Whether the marks are class codes."""
        return self.values.ndim == 1

    def select_cells(self, cells: Array) -> "Marks":
        """Return the marks of the cells at the indices `cells`."""
        return Marks(self.values.take(cells, axis=0), self.n_columns)

    def count_cells(self) -> Array:
        """Return the number of cells in each class, or with each feature, with shape (n_columns,)."""
        if self.is_categorical:
            return np.bincount(self.values, minlength=self.n_columns)
        return np.full(self.n_columns, len(self.values))

    def center_columns(self) -> "Marks":
        """Return mean-centred float64 features, one-hot encoding classes. A constant column becomes exactly 0."""
        features = np.eye(self.n_columns)[self.values] if self.is_categorical else self.values.astype(np.float64)
        features -= features[0].copy()
        return Marks(features - features.mean(axis=0), self.n_columns)


def iter_permutations(
    source: Marks, target: Marks, n_permutations: int, rng: np.random.Generator
) -> Iterator[tuple[Marks, Marks]]:
    """Yield the observed marks, then `n_permutations` permutations; identical objects are permuted jointly."""
    yield source, target
    for _ in range(n_permutations):
        permuted = source.select_cells(rng.permutation(len(source.values)))
        yield permuted, permuted if target is source else target.select_cells(rng.permutation(len(target.values)))
