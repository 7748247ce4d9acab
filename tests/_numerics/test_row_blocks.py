import numpy as np
import pytest
from scipy import sparse

from cytostate._numerics.blocks import compute_block_slices
from cytostate._numerics.moments import compute_column_moments, compute_row_sums, normalize_total
from cytostate._numerics.pairwise_sum import PairwiseSum, merge_partial_sums
from cytostate._numerics.parallel import ThreadExecutor
from cytostate._numerics.row_blocks import RowBlocks, take_columns
from cytostate._numerics.sparse_matmul import multiply_block, multiply_transposed_block
from cytostate._numerics.svd import compute_truncated_svd
from helpers import to_dense


@pytest.fixture(scope="module")
def counts():
    rng = np.random.default_rng(0)
    return rng.poisson(rng.gamma(0.5, 1, (2500, 4)) @ rng.gamma(0.3, 1, (4, 80))).astype(np.float32)


@pytest.fixture(params=[np.asarray, sparse.csc_matrix])
def rows(request, counts):
    return RowBlocks.from_matrix(request.param(counts), ThreadExecutor(2))


def test_row_blocks_reductions_equal_dense_arithmetic(rows, counts):
    rng = np.random.default_rng(1)
    right, left, groups = rng.random((80, 5)), rng.random((2500, 5)), rng.integers(-1, 3, 2500)
    assert len(rows.slices) > 1
    np.testing.assert_allclose(rows.map_concat(multiply_block, right), counts @ right)
    np.testing.assert_allclose(rows.map_sum(multiply_transposed_block, by_row=[left]), counts.T @ left)
    np.testing.assert_array_equal(to_dense(rows.take(np.array([3, 2000]))), counts[[3, 2000]])
    np.testing.assert_allclose(compute_column_moments(rows).variance, counts.var(axis=0, ddof=1, dtype=float))
    np.testing.assert_allclose(
        compute_column_moments(rows, groups, 3).mean[2], counts[groups == 2].mean(axis=0, dtype=float)
    )
    totals = rows.apply(normalize_total, 100).map_concat(compute_row_sums)
    np.testing.assert_allclose(totals, 100 * counts.any(axis=1), rtol=1e-6)


def test_map_with_state_passes_state_between_calls(rows, counts):
    def add_totals(block, state):
        return compute_row_sums(block) + (0 if state is None else state), block.shape[0]

    state, _ = rows.map_with_state(add_totals, None)
    state, n_rows = rows.map_with_state(add_totals, state)
    assert n_rows == 2500
    np.testing.assert_array_equal(rows.wrap_state(state, 1).collect(), 2 * counts.sum(axis=1))


def test_truncated_svd_equals_exact_pca(rows, counts):
    pca = compute_truncated_svd(rows, 4, np.random.default_rng(0))
    centred = counts - counts.mean(axis=0)
    np.testing.assert_allclose(pca.singular_values, np.linalg.svd(centred, compute_uv=False)[:4], rtol=1e-4)
    np.testing.assert_allclose(pca.scores, centred @ pca.loadings, atol=1e-3)


@pytest.mark.parametrize(("n_rows", "min_blocks"), [(100_000, 16), (1_000_000, 64)])
def test_compute_block_slices_narrow_matrix_has_blocks_for_many_threads(n_rows, min_blocks):
    slices = compute_block_slices(n_rows, 20)
    assert min_blocks <= len(slices) <= 64
    np.testing.assert_array_equal(np.concatenate([np.arange(n_rows)[rows] for rows in slices]), np.arange(n_rows))


@pytest.mark.parametrize("columns", [[2, 5, 79], [70, 3, 8], [4, 1, 4], []])
def test_take_columns_equals_dense_indexing(rows, counts, columns):
    actual = take_columns(rows, np.array(columns, dtype=int)).collect()
    np.testing.assert_array_equal(to_dense(actual), counts[:, columns])


@pytest.mark.parametrize("n_terms", [1, 2, 7, 16, 23])
def test_pairwise_sum_is_independent_of_order_and_grouping(n_terms):
    rng = np.random.default_rng(n_terms)
    terms = rng.standard_normal((n_terms, 50)) * 10.0 ** rng.integers(-8, 8, (n_terms, 1))
    terms.flags.writeable = False
    totals = []
    for n_groups in (1, 1, 3, 5):
        groups = [PairwiseSum() for _ in range(n_groups)]
        for i in rng.permutation(n_terms).tolist():
            groups[rng.integers(n_groups)].add_term((terms[i], np.float32(0.5), 1), i)
        total, half_count, count = merge_partial_sums(group.partial_sums for group in groups).compute_total()
        assert (half_count, half_count.dtype, count, count.dtype) == (n_terms / 2, np.float64, n_terms, np.int64)
        totals.append(total)
    np.testing.assert_array_equal(totals, [totals[0]] * 4)
    np.testing.assert_allclose(totals[0], terms.sum(axis=0), rtol=1e-9)
