"""The GMDF design: the contexts of each dataset and of each factor."""

from dataclasses import dataclass, replace

import numpy as np

from cytostate._numerics.blocks import Array

SHARED = -1
PARTIAL = -2


@dataclass(frozen=True)
class Design:
    """Dataset-context membership, and the context of each factor of a run."""

    membership: Array  # datasets x contexts, boolean; a dataset may be in several contexts
    factor_contexts: Array  # (factors,) int, sorted: a context index, or SHARED
    penalties: Array  # (contexts,) lambda
    paper_solver: bool = False  # block updates throughout, which keeps the scales of programs comparable across runs
    tolerance: float = 1e-4  # of the relative decrease of the objective; the paper's value

    def get_active_mask(self, factor_contexts: Array) -> Array:
        """Return datasets x factors, bool: whether each factor is active in each dataset."""
        everywhere = np.ones((len(self.membership), 1), dtype=bool)
        return np.hstack([everywhere, self.membership])[:, factor_contexts + 1]

    def add_shared_factors(self, count: int) -> "Design":
        """Return the design with `count` more shared factors."""
        return replace(self, factor_contexts=np.append(np.full(count, SHARED), self.factor_contexts))

    @property
    def coupling(self) -> Array:
        """Factors x factors: the multiplier of both Gram matrices, 1 + lambda within a context and 1 elsewhere."""
        penalties = np.append(0, self.penalties)[self.factor_contexts + 1]
        return 1 + (self.factor_contexts[:, None] == self.factor_contexts) * penalties
