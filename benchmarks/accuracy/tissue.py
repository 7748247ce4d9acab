"""Accuracy of ccD-CMD: the approximation, time, the intervals, and ten million cells.

Run as ``python -m benchmarks.accuracy.tissue [approximation] [time] [intervals] [scale]``.
"""

import resource
import sys
import warnings

import anndata as ad
import numpy as np
from scipy.linalg import orthogonal_procrustes

import cytostate as cs
from benchmarks.cases.tissue import MARKERS, simulate_cycling_cells
from benchmarks.harness import get_reference_path


def run_ccd_cmd(adata, markers=MARKERS, **options):
    cs.tl.ccd_cmd(adata, markers, **options)
    return adata.uns["ccd_cmd"]["coherence"].iloc[0]


def report_approximation():
    real = ad.read_h5ad(get_reference_path("data/breast_tumor_4i_zikry2024.h5ad"))
    panel = np.load(get_reference_path("expected/proliferation/ccd_tumor4i_all.npz"))["markers"].tolist()
    rng = np.random.default_rng(0)
    jittered = real.X[rng.integers(real.n_obs, size=30_000)] + 0.2 * rng.standard_normal((30_000, real.n_vars))
    inputs = {
        f"simulated, offsets {offsets}, noise {noise}": (simulate_cycling_cells(30_000, offsets, noise, seed), MARKERS)
        for seed, (offsets, noise) in enumerate([(0, 0.3), (0.5, 0.3), (1, 0.3), (0.5, 1)])
    }
    inputs["noise alone"] = ad.AnnData(rng.standard_normal((30_000, 10))), [str(i) for i in range(10)]
    inputs |= {"4i, ten markers": (real, panel), "4i, default markers": (real, None)}
    inputs["4i, resampled with noise"] = ad.AnnData(jittered, var=real.var), panel
    for name, (adata, markers) in inputs.items():
        exact, embedding = run_ccd_cmd(adata, markers, exact=True), adata.obsm["X_ccd_cmd"]
        errors = []
        for seed in range(3):
            row, approximate = run_ccd_cmd(adata, markers, exact=False, rng=seed), adata.obsm["X_ccd_cmd"]
            error_norm = np.linalg.norm(approximate @ orthogonal_procrustes(approximate, embedding)[0] - embedding)
            errors.append(
                [error_norm / np.linalg.norm(embedding), row["cfd"] - exact["cfd"], row["iov"] - exact["iov"]]
            )
        print(name, adata.n_obs, "worst of embedding, CFD, IOV:", np.abs(errors).max(axis=0).round(4))


def report_time():
    for offsets in (0, 0.5, 1):
        scores = []
        for seed in range(10):
            adata = simulate_cycling_cells(1500, offsets, seed=seed)
            for form in ("signed", "absolute"):
                run_ccd_cmd(adata, time_form=form)
                phasors = np.exp(2j * np.pi * adata.obs[["ccd_cmd_time", "phase"]].to_numpy()).T
                scores.append(max(abs((phasors[0] / phasors[1]).mean()), abs((phasors[0] * phasors[1]).mean())))
        print(f"offsets {offsets}: worst order score, signed and absolute", np.reshape(scores, (-1, 2)).min(axis=0))


def report_intervals():
    population = simulate_cycling_cells(200_000)
    rng = np.random.default_rng(0)
    population = population[rng.random(200_000) < 0.7 + 0.3 * np.cos(2 * np.pi * population.obs["phase"])].copy()
    truth = run_ccd_cmd(population)
    rows = [
        run_ccd_cmd(population[rng.choice(population.n_obs, 500, False)].copy(), n_bootstrap=200) for _ in range(200)
    ]
    for name in ("cfd", "iov"):
        covered = np.mean([row[f"{name}_low"] <= truth[name] <= row[f"{name}_high"] for row in rows])
        print(f"{name} {truth[name]:.3f}: covered by {covered:.0%} of 200 intervals on 500 cells")


def report_scale():
    row = run_ccd_cmd(simulate_cycling_cells(10_000_000))
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024 / 1e9
    print(f"10M cells: CFD {row['cfd']:.2f}; the process peaked at {peak:.2f} GB, input included")


if __name__ == "__main__":
    warnings.filterwarnings("ignore", "The published distance folds")
    for name in sys.argv[1:] or ["scale", "approximation", "time", "intervals"]:
        globals()[f"report_{name}"]()
