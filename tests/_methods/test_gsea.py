from itertools import combinations

import numpy as np
import pytest
from scipy.stats import kstest

from cytostate._methods.enrichment.gsea import compute_normal_scores, compute_running_sum, run_gsea


def compute_reference_score(metric, hits):
    """Evaluate equation 1 of Subramanian et al. 2005 at every rank."""
    is_hit = np.isin(np.arange(len(metric)), hits)
    deviations = np.cumsum(np.abs(metric) * is_hit) / np.abs(metric[hits]).sum() - np.cumsum(~is_hit) / (~is_hit).sum()
    return deviations, np.abs(deviations).argmax()


def test_run_gsea_scores_and_leading_edges_match_definition():
    rng = np.random.default_rng(0)
    metric = -np.sort(-rng.standard_t(3, 300))
    gene_sets = [np.sort(rng.choice(300, size, replace=False)) for size in rng.integers(1, 120, 40)]
    result = run_gsea(metric, gene_sets, rng)
    for hits, es, edge in zip(gene_sets, result.es, result.leading_edges, strict=True):
        deviations, peak = compute_reference_score(metric, hits)
        assert es == pytest.approx(deviations[peak])
        np.testing.assert_allclose(compute_running_sum(metric, hits), deviations, atol=1e-12)
        assert sorted(edge) == hits[hits <= peak if es > 0 else hits > peak].tolist()


def test_run_gsea_pvalues_and_nes_match_exhaustive_enumeration():
    metric = np.linspace(3, -1, 30)
    all_sets = [np.array(hits) for hits in combinations(range(30), 4)]
    null = np.array([deviations[peak] for deviations, peak in (compute_reference_score(metric, s) for s in all_sets)])
    gene_sets = [np.array(hits) for hits in ([0, 2, 3, 6], [23, 26, 27, 29], [1, 5, 9, 20])]
    results = [run_gsea(metric, gene_sets, np.random.default_rng(seed)) for seed in range(10)]
    for i, es in enumerate(results[0].es):
        same_sign = np.abs(null[np.sign(null) == np.sign(es)])
        assert np.mean([r.pvalue[i] for r in results]) == pytest.approx((same_sign >= abs(es) - 1e-12).mean(), rel=0.35)
        assert np.mean([r.nes[i] for r in results]) == pytest.approx(es / same_sign.mean(), rel=0.02)


@pytest.mark.parametrize(
    "metric", [compute_normal_scores(2000), np.linspace(1, 0, 2000) ** 50], ids=["normal", "skewed"]
)
def test_run_gsea_pvalues_are_uniform_for_random_sets(metric):
    rng = np.random.default_rng(1)
    gene_sets = [np.sort(rng.choice(2000, size, replace=False)) for size in rng.integers(5, 100, 1500)]
    pvalues = run_gsea(metric, gene_sets, rng).pvalue
    assert kstest(pvalues, "uniform").pvalue > 0.01
    assert (pvalues < 0.01).mean() < 0.02
