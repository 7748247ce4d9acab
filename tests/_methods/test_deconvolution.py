"""The stages of XDec-SM against the outputs of the authors' code."""

import anndata as ad
import numpy as np
import pandas as pd
import pytest
from scipy import stats

from cytostate._methods.deconvolution.factorize import factorize_mixtures, solve_profiles, solve_proportions
from cytostate._methods.deconvolution.markers import run_welch_test, select_welch_markers
from cytostate._methods.deconvolution.transform import fit_unit_scale
from cytostate._numerics.matching import match_columns


@pytest.fixture
def tcga(reference):
    return ad.read_h5ad(reference / "data/xdec_tcga_brca_323.h5ad").X.astype(np.float64)


@pytest.fixture
def cell_lines(reference):
    lines = ad.read_h5ad(reference / "data/xdec_geo_references.h5ad")
    lines.X = fit_unit_scale(lines.X)[1]
    return lines


@pytest.mark.parametrize(("quantile", "name"), [("genes", "rank_first40"), (None, "plain_first40")])
def test_fit_unit_scale_matches_authors_notebook(reference, tcga, quantile, name):
    expected = np.load(reference / "expected/xdec/tcga_transform.npz")[name]
    np.testing.assert_allclose(fit_unit_scale(tcga, quantile)[1][:40], expected, rtol=0, atol=1e-12)


@pytest.mark.parametrize(("quantile", "axis"), [("genes", 0), ("samples", 1)])
def test_fit_unit_scale_quantiles_use_minimum_ranks_for_new_samples(quantile, axis):
    counts = np.random.default_rng(0).poisson(3, (30, 12)).astype(float)
    levels = np.sort(counts, axis=axis).mean(axis=1 - axis)
    equalised = levels[stats.rankdata(counts, "min", axis=axis).astype(int) - 1]
    scale, values = fit_unit_scale(counts, quantile)
    np.testing.assert_allclose(values, np.expm1(-equalised / equalised.max(axis=0)) / np.expm1(-1), atol=1e-14)
    columns = np.array([1, 5, 7])
    np.testing.assert_allclose(
        scale.subset_genes(columns).transform_samples(counts[:4], columns), values[:4, columns], atol=1e-14
    )


def test_run_welch_test_matches_scipy():
    rng = np.random.default_rng(0)
    a, b = rng.normal(0, 1, (4, 50)), rng.normal(1, 3, (9, 50))
    np.testing.assert_allclose(run_welch_test(a, b)[0], stats.ttest_ind(a, b, equal_var=False).pvalue, rtol=1e-10)


def test_run_welch_test_matches_edec(reference, cell_lines):
    expected = pd.read_csv(reference / "expected/xdec/stage0_welch.csv", index_col="gene")
    values = np.array(cell_lines[:, expected.index].X)
    for name in cell_lines.obs["cell_type"].unique():
        in_class = (cell_lines.obs["cell_type"] == name).to_numpy()
        pvalues, difference = run_welch_test(values[in_class], values[~in_class])
        np.testing.assert_allclose(pvalues, expected[f"p.{name}"], rtol=1e-8)
        np.testing.assert_allclose(difference, expected[f"diff.{name}"], rtol=1e-8)


def test_select_welch_markers_matches_edec(reference, cell_lines):
    classes, names = pd.factorize(cell_lines.obs["cell_type"])
    pairs = [(names.get_loc(name), names.get_loc("stromal")) for name in ("cancer_epithelial", "normal_epithelial")]
    selected = cell_lines.var_names[select_welch_markers(cell_lines.X, classes, pairs, 25, 1e-4)]
    assert set(selected) == set(pd.read_csv(reference / "expected/xdec/stage0_genes.csv")["gene"])


def test_solve_profiles_and_proportions_match_edec_trace(reference, tcga):
    expected = np.load(reference / "expected/xdec/tcga_stage1.npz")
    values = fit_unit_scale(tcga, "genes")[1]
    np.testing.assert_allclose(solve_profiles(values, expected["P0"]), expected["M0"], rtol=0, atol=1e-8)
    np.testing.assert_allclose(solve_proportions(values, expected["M0"]), expected["P1"], rtol=0, atol=1e-8)
    np.testing.assert_allclose(solve_profiles(values, expected["P1"]), expected["M1"], rtol=0, atol=1e-8)
    proportions, trace = expected["P0"], []
    for _ in expected["rss_trace"]:
        profiles = solve_profiles(values, proportions)
        trace.append(np.square(values - proportions @ profiles).sum())
        proportions = solve_proportions(values, profiles)
    np.testing.assert_allclose(trace, expected["rss_trace"], rtol=1e-7)


def test_factorize_mixtures_with_anchors_matches_edec(reference):
    simulation = np.load(reference / "expected/xdec/simulation.npz")
    expected = np.load(reference / "expected/xdec/simulation_stage1.npz")
    values = np.vstack([simulation["X"], simulation["references"][simulation["anchor_rows"]]])
    fit = factorize_mixtures(values, 4, np.random.default_rng(0))
    assert fit.objective == pytest.approx(expected["rss"], rel=1e-7)
    matched = fit.proportions[:, match_columns(expected["P"], fit.proportions)[0]]
    np.testing.assert_allclose(matched, expected["P"], atol=1e-3)


def test_factorize_mixtures_with_pure_samples_recovers_proportions():
    rng = np.random.default_rng(0)
    profiles = rng.random((3, 60)) * (rng.random((3, 60)) < 0.6)
    proportions = np.vstack([np.eye(3), rng.dirichlet(np.ones(3), 40)])
    fit = factorize_mixtures(proportions @ profiles, 3, rng)
    assert fit.converged
    np.testing.assert_allclose(
        fit.proportions[:, match_columns(proportions, fit.proportions)[0]], proportions, atol=1e-3
    )
