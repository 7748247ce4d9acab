"""Recovery of planted programs, and error rates of the markers.

Run as ``python -m benchmarks.accuracy.gmdf [programs] [scopes] [permuted] [markers]``.
"""

import sys

import anndata as ad
import numpy as np
import pandas as pd
from scipy import stats

import cytostate as cs
from benchmarks.cases.gmdf import simulate_paper_scale
from benchmarks.harness import get_reference_path
from cohort_helpers import score_recovery, simulate_sample_effects
from cytostate._methods.expression.markers import compute_sufficient_statistics, sum_groups
from cytostate._methods.expression.mixed_model import fit_reml
from cytostate._numerics.row_blocks import RowBlocks


def simulate_two_cohorts(rng):
    return cs.datasets.cohorts((200, 200), 1000, n_specific=2, module_size=100, depth=1100, rng=rng)


def simulate_nested(rng):
    sizes, types = (1200, 300, 120, 600, 200, 80), list("aaabbb")
    return cs.datasets.cohorts(sizes, 800, n_shared=4, cancer_types=types, module_size=50, depth=550, rng=rng)


def report_programs():
    rows = []
    for simulate, n_seeds in ((simulate_two_cohorts, 5), (simulate_nested, 5), (simulate_paper_scale, 1)):
        for seed in range(200, 200 + n_seeds):
            adata = simulate(seed)
            for consensus in ("validated", "paper"):
                cs.tl.gmdf(adata, list(adata.obs.columns.drop("sample")), consensus=consensus)
                rows.append({"design": simulate.__name__, "consensus": consensus, "fits": 1} | score_recovery(adata))
    print(pd.DataFrame(rows).groupby(["design", "consensus"], sort=False).sum().to_string())


def report_scopes():
    """Count false shared programs, with 3 shared modules and 2 that each occur in half of the datasets."""
    rows = []
    for n_datasets, n_cells in ((4, 30), (4, 1000), (20, 30), (20, 200), (96, 30), (96, 60)):
        for library_size in (150, 800):
            adata = cs.datasets.cohorts((n_datasets * n_cells // 2,) * 2, n_shared=3, depth=library_size, rng=len(rows))
            halves = adata.obs["cohort"].cat.codes.to_numpy(int)
            adata.obs["dataset"] = halves * n_datasets + np.arange(adata.n_obs) % (n_datasets // 2)
            cs.tl.gmdf(adata, "dataset", n_specific=2)
            programs, recovery = adata.uns["gmdf"]["programs"], score_recovery(adata)
            n_shared = len(programs.query("scope == 'shared' and not baseline"))
            counts = {"true shared": recovery["shared_found"], "false shared": n_shared - recovery["shared_found"]}
            rows.append(
                {"datasets": n_datasets, "cells": n_cells, "counts": library_size, **counts, "programs": len(programs)}
            )
    print(pd.DataFrame(rows).to_string(index=False))


def report_permuted():
    """Count the programs in real counts (Kang et al. 2018) after resampling each gene independently."""
    counts, rng = ad.read_h5ad(get_reference_path("data/kang_ifnb_4samples.h5ad")).X.toarray(), np.random.default_rng(0)
    for n_samples, n_cells in ((10, 300), (100, 50), (300, 35)):
        values = np.take_along_axis(counts, rng.integers(len(counts), size=(n_samples * n_cells, counts.shape[1])), 0)
        adata = ad.AnnData(values.astype(np.float32), obs={"sample": np.arange(len(values)) % n_samples})
        for tool, options in (("meta_programs", {}), ("gmdf", {"n_specific": 1})):
            try:
                getattr(cs.tl, tool)(adata, "sample", **options)
                outcome = adata.uns[tool]["names"].tolist()
            except ValueError as error:
                outcome = error
            print(f"{tool}, {n_samples} samples of {n_cells} cells: {outcome}", flush=True)


def compute_marker_pvalues(adata):
    """One-sided p-values: ours, lmerTest's rule, and the t-test on sample means where that applies."""
    obs = adata.obs
    cs.tl.markers(adata, "group", sample_key="sample", depth_key="depth")
    run_cytostate = adata.uns["markers"]["table"].query("group == 'True'")["pvalue"]
    log_size = np.log(obs["depth"].to_numpy() / 5000)
    sums = sum_groups(
        RowBlocks.from_matrix(adata.X, layout="csr"), obs["group"].to_numpy(int), obs["sample"].to_numpy(), log_size
    )
    data = compute_sufficient_statistics(*sums[::-1])
    test = fit_reml(data).compute_satterthwaite_test()
    pvalues = {"ours": run_cytostate, "lmerTest": stats.t.sf(test.estimate / test.error, test.df)}
    if data.between_samples:
        high, means = data.x[:, 1] == 1, data.y - data.x[:, 2:]  # given the true effect of depth
        pvalues["means"] = stats.ttest_ind(means[high], means[~high], alternative="greater").pvalue
    return pvalues


def report_markers():
    designs = {
        "within 6": ([20, 80, 40, 30, 60, 50], False, 0),
        "between 4 equal": ([40] * 4, True, 0),
        "between 6 unequal": ([20, 80, 40, 30, 60, 50], True, 0),
        "between 12 very unequal": ([5, 10, 200, 8, 30, 150, 15, 60, 100, 6, 12, 40], True, 0),
        "between 6, one group small": ([10, 100, 15, 200, 8, 60], True, 0),
        "between 6, one stray cell": ([20, 80, 40, 30, 60, 50], True, 1),
    }
    rows = []
    for name, (sizes, between, strays) in designs.items():
        for sample_sd in (0, 0.1, 0.3, 1):
            row = {"design": name, "sample_sd": sample_sd}
            seed = len(rows)
            options = {"between": between, "sample_sd": sample_sd, "strays": strays}
            for test, p in compute_marker_pvalues(simulate_sample_effects(sizes, 20_000, **options, seed=seed)).items():
                row |= {f"{test} 5%": 100 * np.mean(p < 0.05), f"{test} 0.1%": 100 * np.mean(p < 0.001)}
            effect = 0.3 + sample_sd * between
            for test, p in compute_marker_pvalues(
                simulate_sample_effects(sizes, 5000, **options, effect=effect, seed=100 + seed)
            ).items():
                row[f"{test} power"] = 100 * np.mean(p < 0.05)
            rows.append(row)
    print(pd.DataFrame(rows).round(2).to_string(index=False))


if __name__ == "__main__":
    cs.settings.progress = False
    for name in sys.argv[1:] or ["programs", "markers"]:
        globals()[f"report_{name}"]()
