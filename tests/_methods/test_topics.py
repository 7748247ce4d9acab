import itertools
from unittest.mock import patch

import anndata as ad
import numpy as np
import pytest
from scipy import sparse

import cytostate as cs
from cytostate._methods.topics import initialization, lda
from cytostate._methods.topics.fold_in import fold_in_cells
from cytostate._methods.topics.gibbs import sample_topics
from cytostate._methods.topics.kernels import GeneMatrix, compute_gene_totals
from cytostate._methods.topics.lda import TopicModel, compute_dirichlet_mean, fit_topics, run_em_iteration
from cytostate._methods.topics.scores import (
    compute_cell_scores,
    compute_collapsed_log_likelihood,
    compute_gene_scores,
    compute_perplexity,
)
from cytostate._methods.topics.selection import (
    compute_coherence,
    compute_held_out_perplexity,
    compute_perplexity_change,
)
from cytostate._methods.topics.tokenize import Tokenizer, select_genes, tokenize_counts
from cytostate._methods.topics.tokens import pack_rows, pack_tokens, unpack_tokens
from cytostate._numerics.hvg import compute_gene_statistics, compute_standardized_variances
from cytostate._numerics.matching import correlate_columns, find_top_rows, match_columns
from cytostate._numerics.row_blocks import RowBlocks
from lda_loop import compute_em_sums


def pack_matrix(matrix):
    return pack_rows(RowBlocks.from_matrix(matrix, layout="csr"))


def load_expected(reference, name):
    return np.load(reference / "expected" / "titan" / f"{name}.npz")


def load_benchmark_split(stored):
    parts = []
    for name in ("train", "test_observed", "test_hidden"):
        arrays = tuple(stored[f"{name}_{part}"].astype(np.int32) for part in ("data", "indices", "indptr"))
        parts.append(pack_matrix(sparse.csr_array(arrays, shape=(len(arrays[2]) - 1, int(stored["n_genes"])))))
    return parts


def fit_with_paper_priors(tokens, k, seed=0):
    return fit_topics(tokens, k, 50.0, 0.1, 30, np.random.default_rng(seed))


def compute_max_correlation(columns):
    return np.triu(correlate_columns(columns, columns), 1).max()


def compute_log_likelihoods(cell_topic, topic_gene):
    words = compute_collapsed_log_likelihood(topic_gene, 0.1)
    return words + compute_collapsed_log_likelihood(cell_topic, 50), words


@pytest.mark.parametrize("k", [2, 16, 30, 37, 70, 100])
def test_run_em_iteration_matches_dense_formula(k):
    rng = np.random.default_rng(k)
    tokens = rng.poisson(3, (23, 41)) * (rng.random((23, 41)) < np.linspace(0, 1, 41))
    counts, phi = rng.gamma(2, 5, (23, k)).astype(np.float32), rng.dirichlet(np.ones(41), k).T
    block = pack_tokens(sparse.csr_array(tokens))
    (updated, _), sums = run_em_iteration(block, (counts, counts), GeneMatrix(phi), np.float32(0.5), np.float32(0.9))
    ratios = tokens / ((counts + 0.5) @ phi.T)
    np.testing.assert_allclose(updated, (counts + 0.5) * (ratios @ phi), rtol=1e-5)
    np.testing.assert_allclose(sums, ratios.T @ (counts + 0.5), rtol=1e-5)


@pytest.mark.parametrize("k", [3, 20])
def test_compute_em_sums_matches_scalar_loop(k):
    rng = np.random.default_rng(k)
    tokens = sparse.csr_array(rng.poisson(0.4, (301, 203)).astype(np.float32))
    weights, phi = (rng.gamma(2, 1, (n_rows, k)).astype(np.float32) for n_rows in tokens.shape)
    expected = compute_em_sums(tokens.data, tokens.indices, tokens.indptr, weights, phi)
    for actual, reference_sums in zip(
        GeneMatrix(phi).compute_em_sums(pack_tokens(tokens), weights), expected, strict=True
    ):
        np.testing.assert_allclose(actual, reference_sums, rtol=1e-4)


@pytest.mark.parametrize("k", [2, 16, 37])
def test_fold_in_cells_matches_em_iterations(k):
    rng = np.random.default_rng(k)
    tokens = rng.poisson(3, (23, 41)) * (rng.random((23, 41)) < np.linspace(0, 1.2, 23)[:, None])
    phi, normalizers = rng.dirichlet(np.ones(41), k).T.astype(np.float32, order="C"), rng.uniform(0.5, 2, (23, k))
    block, normalizers = pack_tokens(sparse.csr_array(tokens)), normalizers.astype(np.float32)
    alpha, momenta = np.float32(0.5), np.float32([0, 0.3, 0.9, 0.9])
    state = (np.zeros_like(normalizers),) * 2
    for momentum in momenta:
        state, _ = run_em_iteration(block, state, GeneMatrix(phi), alpha, momentum, normalizers)
    np.testing.assert_allclose(fold_in_cells(block, normalizers, phi, alpha, momenta), state[0], rtol=1e-4)


def test_topic_initializer_reuses_svd_for_similar_topic_counts():
    tokens = pack_rows(RowBlocks.from_matrix(cs.datasets.planted_topics(200, 3, n_genes=60, depth=60).X, layout="csr"))
    initializer, rng = initialization.TopicInitializer(tokens), np.random.default_rng(0)
    with patch.object(initialization, "compute_subspace_svd", wraps=initialization.compute_subspace_svd) as svd:
        widths = [initializer.initialize_topics(k, rng)[1].shape[1] for k in (3, 6, 7, 22)]
    assert widths == [3, 6, 7, 22]
    assert svd.call_count == 2


@pytest.mark.parametrize("has_batches", [False, True])
def test_fit_topics_on_sample_matches_fit_on_all_cells(has_batches, monkeypatch):
    cells = cs.datasets.planted_topics(4000, 4, n_genes=200, depth=200)
    # Sorted by topic, so that a sample of consecutive cells would miss some. The last batch has a single cell.
    matrix = sparse.csr_array(cells.X)[np.argsort(cells.obsm["true_weights"].argmax(axis=1))]
    batches = np.append(np.arange(3999) % 2, 2) if has_batches else None
    if has_batches:
        matrix = matrix * np.where((batches[:, None] == 1) & (np.arange(200) % 5 == 0), 3, 1)
    tokens = pack_matrix(matrix)
    expected = fit_topics(tokens, 4, 1.0, 0.1, 30, np.random.default_rng(0), batches)
    monkeypatch.setattr(lda, "_MIN_CELLS_TO_SAMPLE", 4000)
    monkeypatch.setattr(lda, "_MIN_SAMPLE_SIZE", 100)
    with patch.object(lda, "take_cells", wraps=lda.take_cells) as take_cells:
        actual = fit_topics(tokens, 4, 1.0, 0.1, 30, np.random.default_rng(0), batches)
    assert take_cells.call_args.args[1].sum() < 600
    assert match_columns(expected.theta, actual.theta)[1].min() > 0.995
    np.testing.assert_allclose(actual.gene_counts.sum(), matrix.sum(), rtol=1e-4)
    perplexities = [compute_perplexity(tokens, m.theta, m.phi, batches, m.batch_factors) for m in (actual, expected)]
    assert perplexities[0] == pytest.approx(perplexities[1], rel=2e-3)


def test_pack_rows_merged_blocks_give_same_tokens_and_fit():
    matrix = cs.datasets.planted_topics(600, 3, n_genes=60, depth=60).X.tolil()
    matrix[5, 7] = 300  # one block needs wider numbers than the others
    matrix = sparse.csr_array(matrix)
    whole = RowBlocks.from_matrix(matrix)
    slices = [slice(i, i + 10) for i in range(0, 600, 10)]
    merged = pack_rows(RowBlocks(matrix.shape, slices, [matrix[part] for part in slices], whole.executor))
    assert len(merged.slices) == 10
    cell_mask = np.arange(600) % 5 == 0
    np.testing.assert_array_equal(
        merged.map_concat(unpack_tokens, by_row=[cell_mask]).toarray(), matrix[cell_mask].toarray()
    )
    np.testing.assert_array_equal(merged.map_sum(compute_gene_totals), matrix.sum(axis=0))
    actual, unmerged = fit_with_paper_priors(merged, 3), fit_with_paper_priors(pack_rows(whole), 3)
    np.testing.assert_allclose(actual.theta, unmerged.theta, atol=1e-4)
    assert compute_perplexity(merged, actual.theta, actual.phi) == pytest.approx(
        compute_perplexity(pack_rows(whole), actual.theta, actual.phi)
    )
    sampled, _ = sample_topics(merged, actual, range(2), 1, np.random.default_rng(0))
    np.testing.assert_array_equal(sampled.cell_counts.sum(axis=1), matrix.sum(axis=1))
    np.testing.assert_array_equal(sampled.gene_counts.sum(axis=1), matrix.sum(axis=0))


def test_sample_topics_matches_exact_posterior():
    """Compare the sampled log-likelihoods with their exact distribution over all states of seven tokens."""
    tokens, k, alpha, beta = np.array([[3, 1], [1, 2]]), 3, 0.4, 0.3
    cells, genes = (index.repeat(tokens.ravel()) for index in np.indices(tokens.shape).reshape(2, -1))
    logs = []
    for topics in itertools.product(range(k), repeat=tokens.sum()):
        by_cell, by_gene = np.zeros((2, k)), np.zeros((k, 2))
        np.add.at(by_cell, (cells, topics), 1)
        np.add.at(by_gene, (topics, genes), 1)
        logs.append(compute_collapsed_log_likelihood(by_cell, alpha) + compute_collapsed_log_likelihood(by_gene, beta))
    levels, sizes = np.unique(np.round(logs, 8), return_counts=True)
    exact = np.cumsum(sizes * np.exp(levels)) / np.sum(sizes * np.exp(levels))
    first = TopicModel(np.ones((2, k)), np.ones((2, k)), alpha, beta)
    _, trace = sample_topics(pack_matrix(tokens), first, range(20_000), 0, np.random.default_rng(0))
    assert np.abs((trace[:, None] <= levels + 1e-6).mean(axis=0) - exact).max() < 0.015


def test_compute_coherence_is_one_for_cooccurring_and_zero_for_independent_genes():
    rng = np.random.default_rng(0)
    counts = np.kron(np.eye(2), np.ones((10, 1))) * 100
    together = (rng.random((4000, 2)) < 0.3).repeat(10, axis=1)
    assert compute_coherence(sparse.csc_array(together.astype(np.float32)), counts) == pytest.approx(1)
    assert abs(compute_coherence(sparse.csc_array((rng.random((4000, 20)) < 0.3).astype(np.float32)), counts)) < 0.01


@pytest.mark.parametrize("n", [1, 20, 500])
def test_find_top_rows_is_stable_for_ties(n):
    scores = np.random.default_rng(0).poisson(2, (300, 4)).astype(float)
    scores[5:, 0] = np.nan
    np.testing.assert_array_equal(find_top_rows(scores, n), np.argsort(-scores, axis=0, kind="stable")[:n])


def test_select_genes_prefers_program_genes():
    cells = cs.datasets.planted_topics(500, 3, n_genes=1500)
    columns, _ = select_genes(RowBlocks.from_matrix(cells.X), "clr", 150)  # a fifth of all genes have a program
    assert cells.varm["true_genes"][columns].any(axis=1).mean() > 0.9


def test_compute_standardized_variances_matches_scanpy(reference):
    import scanpy as sc

    cells = ad.read_h5ad(reference / "data" / "pbmc3k.h5ad")
    from_scanpy = sc.pp.highly_variable_genes(cells, flavor="seurat_v3", n_top_genes=5000, inplace=False)
    rows = RowBlocks.from_matrix(cells.X)
    np.testing.assert_allclose(
        compute_standardized_variances(rows, compute_gene_statistics(rows)), from_scanpy["variances_norm"], rtol=0.02
    )
    assert from_scanpy["highly_variable"].to_numpy()[select_genes(rows, "clr", 5000)[0]].mean() > 0.98


def test_tokenize_counts_matches_seurat(reference):
    stored = load_expected(reference, "clr_seurat")
    rows = RowBlocks.from_matrix(stored["counts"], layout="csr")
    columns, means = select_genes(rows, "clr", None)
    tokens = tokenize_counts(rows, columns, Tokenizer("clr", "gene", means)).collect().toarray()
    np.testing.assert_array_equal(tokens, stored["tokens_per_gene"][:, columns])
    assert tokens.sum() == stored["tokens_per_gene"].sum()


def test_scores_match_published_model(reference):
    stored = load_expected(reference, "t47d_model")
    scores = compute_gene_scores(stored["topic_gene_counts"].T)
    np.testing.assert_allclose(scores.T, stored["gene_scores"], rtol=0, atol=1e-12)
    np.testing.assert_array_equal(stored["genes"][find_top_rows(scores, 50)].T, stored["top50"])
    np.testing.assert_allclose(
        compute_cell_scores(stored["cell_topic_counts_summed"]), stored["cell_scores"], rtol=0, atol=1e-12
    )
    actual = compute_log_likelihoods(stored["cell_topic_counts_last"], stored["topic_gene_counts"])
    np.testing.assert_allclose(actual, stored["loglik"], rtol=1e-9)


def test_compute_perplexity_matches_reference(reference):
    stored = load_expected(reference, "perplexity_small")
    values = []
    for k, log_likelihood in zip(stored["n_topics"], stored["loglik"], strict=True):
        by_cell, by_gene = stored[f"cell_topic_{k}"], stored[f"topic_gene_{k}"]
        theta, phi = compute_dirichlet_mean(by_cell, 0.0, axis=1), compute_dirichlet_mean(by_gene.T.copy(), 0.0, axis=0)
        values.append(compute_perplexity(pack_matrix(stored["tokens"]), theta, phi))
        np.testing.assert_allclose(compute_log_likelihoods(by_cell, by_gene), log_likelihood, rtol=1e-9)
    np.testing.assert_allclose(values, stored["perplexity"], rtol=1e-9)
    np.testing.assert_allclose(abs(compute_perplexity_change(stored["n_topics"], values))[1:], stored["rpc"], rtol=1e-9)


def test_fit_topics_pbmc_matches_gibbs_quality(reference):
    stored = load_expected(reference, "bench_pbmc")
    training, observed, hidden = load_benchmark_split(stored)
    fit = fit_with_paper_priors(training, 20)
    assert compute_perplexity(training, fit.theta, fit.phi) <= 1083
    assert compute_held_out_perplexity(observed, hidden, fit.phi, 50) <= 1187
    order, correlations = match_columns(stored["tomotopy_theta"], fit.theta)
    tops = [
        find_top_rows(compute_gene_scores(table), 50).T
        for table in (stored["tomotopy_phi"].T, fit.gene_counts[:, order])
    ]
    assert correlations.mean() >= 0.62
    assert np.mean([np.isin(a, b) for a, b in zip(*tops, strict=True)]) >= 0.52
    fit = fit_with_paper_priors(training, 50)
    assert compute_held_out_perplexity(observed, hidden, fit.phi, 50) <= 1239
    assert compute_max_correlation(fit.phi) < 0.9


def test_fit_topics_recovers_all_reference_topics(reference):
    stored = load_expected(reference, "bench_planted")
    training, observed, hidden = load_benchmark_split(stored)
    for seed in range(5):
        fit = fit_with_paper_priors(training, 20, seed)
        assert match_columns(stored["true_usage"], fit.theta)[1].min() > 0.95
        assert max(compute_max_correlation(fit.phi), compute_max_correlation(fit.theta)) < 0.9
        assert compute_held_out_perplexity(observed, hidden, fit.phi, 50) <= 2410
