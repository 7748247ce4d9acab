"""Alternating NMF updates, and the padded memory layout that they need.

Both half-steps are non-negative least squares on a small Gram matrix, solved by coordinate descent on many columns
at once (HALS; Cichocki and Phan 2009).
"""

import numpy as np
from scipy import sparse

from cytostate._numerics.blocks import Array
from cytostate._numerics.jit import jit_fastmath_kernel
from cytostate._numerics.simd import LANES, broadcast_scalar, clip_negative, load_vector, multiply_add, store_vector
from cytostate._numerics.sparse_matmul import zeros_aligned

from .design import SHARED, Design

BATCH = 4 * LANES  # cells whose non-zeros stay in cache between the gather and the scatter
_SWEEPS = 10
_INITIAL_MAX = 0.1
# The usages of a surplus factor can decay to 0 while its program grows, until that overflows float32.
_MIN_GRAM_DIAGONAL = 1e-20
_MAX_MINIBATCHES, _MIN_BATCHES_PER_MINIBATCH = 4, 4  # for each group of cells with equal contexts


class Factorization:
    """The state of one run. Arrays are float32, and padded to the SIMD width or to `BATCH` cells."""

    def __init__(self, scaled: sparse.csr_array, cells: Array, datasets: Array, design: Design) -> None:
        """Allocate the buffers. `cells` indexes rows of `scaled`, and `datasets` has one entry per index."""
        self.factor_contexts, self.coupling = design.factor_contexts, design.coupling
        self.matrix = scaled.data, scaled.indices.view(np.uint32)
        patterns, pattern_of = np.unique(design.get_active_mask(design.factor_contexts), axis=0, return_inverse=True)
        members = [cells[pattern_of[datasets] == group] for group in range(len(patterns))]
        batches = [np.pad(rows, (0, -len(rows) % BATCH), constant_values=-1).reshape(-1, BATCH) for rows in members]
        self.cells = np.concatenate(batches)
        spans = np.stack([scaled.indptr[self.cells], scaled.indptr[self.cells + 1]], axis=-1).astype(np.int64)
        spans[self.cells < 0] = 0
        n_factors, n_active = len(self.factor_contexts), patterns.sum(axis=1).max()
        self.group_factors = np.full((len(patterns), n_active), -1)
        for group, pattern in enumerate(patterns):
            self.group_factors[group, : pattern.sum()] = np.flatnonzero(pattern)
        self.spans, self.batch_counts = spans, np.array([len(group_batches) for group_batches in batches])

        self.n_genes = scaled.shape[1]
        width = n_active + -n_active % LANES
        self.programs = zeros_aligned(n_factors, self.n_genes)
        self.cross = zeros_aligned(*self.programs.shape)
        self.usages = zeros_aligned(len(self.cells) * n_active, BATCH).reshape(-1, n_active, BATCH)
        self.usage_gram = np.zeros((n_factors, n_factors))
        self.workspace = (
            *(zeros_aligned(n_rows, width) for n_rows in (self.n_genes, self.n_genes, BATCH)),
            zeros_aligned(n_active, BATCH),
            np.zeros((n_active, n_active), dtype=np.float32),
        )
        self.program_buffers = zeros_aligned(n_factors, BATCH), zeros_aligned(n_factors, BATCH)

    def initialize_randomly(self, rng: np.random.Generator) -> None:
        """Draw programs and usages from uniform(0, 0.1), leaving the padding at 0."""
        self.programs[:, : self.n_genes] = _INITIAL_MAX * rng.random(
            (len(self.factor_contexts), self.n_genes), dtype=np.float32
        )
        self.usages[:] = _INITIAL_MAX * rng.random(self.usages.shape, dtype=np.float32) * (self.cells >= 0)[:, None]

    def get_used_programs(self) -> tuple[Array, Array]:
        """Return the non-zero programs (genes x programs) and their mask over all factors."""
        used = (self.usage_gram.diagonal() > 0) & self.programs.any(axis=1)
        return self.programs[used, : self.n_genes].T, used

    def get_joint_orders(self) -> tuple[Array, Array]:
        """Return the update orders of usages and programs that sweep all factors together."""
        stages = np.zeros(len(self.factor_contexts), dtype=np.int64)
        return self._schedule_updates(stages), _build_sweep_order(stages, _SWEEPS)

    def _schedule_updates(self, stages: Array, sweeps: int = _SWEEPS) -> Array:
        """Return cell groups x updates: the order of usage updates, given one stage per factor."""
        orders = [_build_sweep_order(stages[active[active >= 0]], sweeps) for active in self.group_factors]
        # Pad with the last row, which is inactive in a group with fewer factors.
        padded = np.full((len(orders), max(map(len, orders))), self.group_factors.shape[1] - 1)
        for row, order in zip(padded, orders, strict=True):
            row[: len(order)] = order
        return padded

    def _get_batch_ranges(self, minibatch: int | None) -> Array:
        """Return groups x 2: the start and stop of each group's batches in `minibatch`, or of all if it is `None`."""
        counts = self.batch_counts[:, None]
        n_minibatches = np.clip(counts // _MIN_BATCHES_PER_MINIBATCH, 1, 1 if minibatch is None else _MAX_MINIBATCHES)
        bounds = (minibatch or 0) % n_minibatches + np.arange(2)
        return counts.cumsum(axis=0) - counts + bounds * counts // n_minibatches

    def run_iteration(self, usage_orders: Array, program_order: Array, minibatch: int | None = None) -> float:
        """Update usages, then programs. Return the objective minus the squared norm of the data.

        With `minibatch`, a cyclic index, only that contiguous fraction of each group's cells takes part.
        """
        self.cross.fill(0)
        self.usage_gram.fill(0)
        state = self.programs, self.usages, self.cross, self.usage_gram
        layout = self.spans, self._get_batch_ranges(minibatch), self.group_factors
        update_usages(self.matrix, layout, usage_orders, self.coupling, *state, self.workspace)
        gram = self.usage_gram.astype(np.float32)
        update_programs(gram, self.cross, self.programs, program_order, self.program_buffers)
        return compute_loss(self.usage_gram, self.cross, self.programs)

    def compute_usage_cv(self) -> Array:
        """Return the coefficient of variation of each factor's usage, over the cells where it is active."""
        group_factors = np.repeat(self.group_factors, self.batch_counts, axis=0).ravel() + 1
        n_cells = np.repeat((self.cells >= 0).sum(axis=1), self.group_factors.shape[1])
        counts, totals = (
            np.bincount(group_factors, x, len(self.factor_contexts) + 1)[1:]
            for x in (n_cells, self.usages.sum(2).ravel())
        )
        squares = self.usage_gram.diagonal() / self.coupling.diagonal()
        return np.sqrt(np.maximum(counts * squares / np.where(totals > 0, totals**2, np.inf) - 1, 0))

    def get_blockwise_orders(self, *, first: bool, sweeps: int = _SWEEPS) -> tuple[Array, Array]:
        """Return the paper's update orders: context usages, context programs, shared programs, then shared usages."""
        contexts_first = np.where(self.factor_contexts == SHARED, self.factor_contexts.max() + 1, self.factor_contexts)
        return self._schedule_updates(self.factor_contexts + (not first), sweeps), _build_sweep_order(
            contexts_first, sweeps
        )


def _build_sweep_order(stages: Array, sweeps: int) -> Array:
    """Return row indices that sweep each stage `sweeps` times in turn, omitting negative stages."""
    sweeps_by_stage = [np.tile(np.flatnonzero(stages == stage), sweeps) for stage in np.unique(stages[stages >= 0])]
    return np.concatenate([np.zeros(0, dtype=np.int64), *sweeps_by_stage])


@jit_fastmath_kernel
def run_coordinate_descent(gram: Array, targets: Array, values: Array, order: Array) -> None:
    """Update the rows of `values` in place, in the sequence `order`. `targets` and `values` are factors x `BATCH`."""
    zero = broadcast_scalar(0)
    for row in order:
        if gram[row, row] <= _MIN_GRAM_DIAGONAL:
            continue
        # The four vectors of a row are independent accumulators, which hides the latency of the multiply-add.
        offset = row * BATCH
        a, b = load_vector(targets, offset), load_vector(targets, offset + LANES)
        c, d = load_vector(targets, offset + 2 * LANES), load_vector(targets, offset + 3 * LANES)
        for other in range(len(gram)):
            # Programs of contexts that share no cell do not interact.
            if other != row and gram[row, other] != 0:
                weight, start = broadcast_scalar(-gram[row, other]), other * BATCH
                a = multiply_add(weight, load_vector(values, start), a)
                b = multiply_add(weight, load_vector(values, start + LANES), b)
                c = multiply_add(weight, load_vector(values, start + 2 * LANES), c)
                d = multiply_add(weight, load_vector(values, start + 3 * LANES), d)
        inverse = broadcast_scalar(1 / gram[row, row])
        for index, total in enumerate((a, b, c, d)):
            store_vector(values, offset + index * LANES, clip_negative(multiply_add(inverse, total, zero)))


@jit_fastmath_kernel
def update_programs(gram: Array, cross: Array, programs: Array, order: Array, buffers: tuple[Array, Array]) -> None:
    """Run coordinate descent on `programs` (factors x genes), in tiles of `BATCH` genes that stay in cache."""
    targets, values = buffers
    for start in range(0, programs.shape[1], BATCH):
        width = min(BATCH, programs.shape[1] - start)
        for row in range(len(programs)):
            for lane in range(0, width, LANES):
                store_vector(targets, row * BATCH + lane, load_vector(cross, row * cross.shape[1] + start + lane))
                store_vector(values, row * BATCH + lane, load_vector(programs, row * cross.shape[1] + start + lane))
        run_coordinate_descent(gram, targets, values, order)
        for row in range(len(programs)):
            for lane in range(0, width, LANES):
                store_vector(programs, row * cross.shape[1] + start + lane, load_vector(values, row * BATCH + lane))


@jit_fastmath_kernel
def compute_row_product(a: Array, i: int, b: Array, j: int) -> float:
    """Return ``a[i] @ b[j]``, accumulated in the dtype of `a`."""
    total = a.dtype.type(0)
    for col in range(a.shape[1]):
        total += a[i, col] * b[j, col]
    return total


@jit_fastmath_kernel
def compute_loss(gram: Array, cross: Array, programs: Array) -> float:
    """Return the objective minus the squared norm of the data. `cross` and `programs` are factors x genes."""
    total = 0.0
    for i in range(len(gram)):
        total -= 2 * compute_row_product(cross, i, programs, i)
        for j in range(i + 1):
            if gram[i, j] != 0:
                total += (1 + (i != j)) * gram[i, j] * compute_row_product(programs, i, programs, j)
    return total


@jit_fastmath_kernel
def gather_products(
    data: Array, indices: Array, spans: Array, by_gene: Array, targets: Array, cell_major: Array
) -> None:
    """Set `targets` (factors x cells) to the product of a batch with `by_gene` (genes x factors)."""
    width = by_gene.shape[1]
    for tile in range(0, width, LANES):
        for cell in range(BATCH):
            entry, stop = spans[cell, 0], spans[cell, 1]
            # Two accumulators hide the latency of the multiply-add.
            even, odd = broadcast_scalar(0), broadcast_scalar(0)
            while entry + 1 < stop:
                current, following = np.uint64(entry), np.uint64(entry + 1)
                even = multiply_add(
                    broadcast_scalar(data[current]), load_vector(by_gene, indices[current] * width + tile), even
                )
                odd = multiply_add(
                    broadcast_scalar(data[following]), load_vector(by_gene, indices[following] * width + tile), odd
                )
                entry += 2
            if entry < stop:
                even = multiply_add(
                    broadcast_scalar(data[entry]), load_vector(by_gene, indices[entry] * width + tile), even
                )
            store_vector(cell_major, cell * width + tile, multiply_add(broadcast_scalar(1), odd, even))
    for program in range(len(targets)):
        for cell in range(BATCH):
            targets[program, cell] = cell_major[cell, program]


@jit_fastmath_kernel
def scatter_products(data: Array, indices: Array, spans: Array, usages: Array, sums: Array, cell_major: Array) -> None:
    """Add a batch's expression, weighted by `usages` (programs x cells), to `sums` (genes x programs)."""
    width = sums.shape[1]
    for program in range(len(usages)):
        for cell in range(BATCH):
            cell_major[cell, program] = usages[program, cell]
    for tile in range(0, width, LANES):
        for cell in range(BATCH):
            usage = load_vector(cell_major, cell * width + tile)
            for entry in range(np.uint64(spans[cell, 0]), np.uint64(spans[cell, 1])):
                offset = indices[entry] * width + tile
                store_vector(
                    sums, offset, multiply_add(broadcast_scalar(data[entry]), usage, load_vector(sums, offset))
                )


@jit_fastmath_kernel
def update_usages(
    matrix: tuple[Array, Array],
    layout: tuple[Array, Array, Array],
    orders: Array,
    coupling: Array,
    programs: Array,
    usages: Array,
    cross: Array,
    usage_gram: Array,
    workspace: tuple[Array, ...],
) -> None:
    """Update `usages` in one pass, and add U'E to `cross` and the coupled U'U to `usage_gram`.

    `usages` is batches x active factors x `BATCH`. Batches are grouped by their contexts. `layout` has each cell's
    range in the CSR arrays of `matrix`, each group's range of batches, and each group's factors, padded with -1.
    """
    data, indices = matrix
    spans, batch_ranges, group_factors = layout
    by_gene, sums, cell_major, targets, gram = workspace
    for group in range(len(group_factors)):
        active, n_active = group_factors[group], 0
        for i in range(len(active)):
            n_active += active[i] >= 0
            for j in range(i + 1):
                product = coupling[active[i], active[j]] * compute_row_product(programs, active[i], programs, active[j])
                gram[i, j] = gram[j, i] = product if active[i] >= 0 else 0.0
        for gene in range(len(by_gene)):
            for i in range(n_active):
                by_gene[gene, i] = programs[active[i], gene]
            for tile in range(0, sums.shape[1], LANES):
                store_vector(sums, gene * sums.shape[1] + tile, broadcast_scalar(0))
        for batch in range(batch_ranges[group, 0], batch_ranges[group, 1]):
            gather_products(data, indices, spans[batch], by_gene, targets, cell_major)
            run_coordinate_descent(gram, targets, usages[batch], orders[group])
            scatter_products(data, indices, spans[batch], usages[batch], sums, cell_major)
            for i in range(n_active):
                for j in range(i + 1):
                    usage_gram[active[i], active[j]] += compute_row_product(usages[batch], i, usages[batch], j)
        for gene in range(len(sums)):
            for i in range(n_active):
                cross[active[i], gene] += sums[gene, i]
    for i in range(len(usage_gram)):
        for j in range(i + 1):
            usage_gram[i, j] = usage_gram[j, i] = usage_gram[i, j] * coupling[i, j]
