"""Spatial correlation, and the simulated cells on which the accuracy of ccD-CMD is measured."""

import os

import anndata as ad
import numpy as np
import pandas as pd
from scipy.spatial import cKDTree

import cytostate as cs
from benchmarks.harness import Benchmark, case

N_CORES = len(os.sched_getaffinity(0))
MARKERS = [f"marker_{i}" for i in range(10)]


def simulate_cycling_cells(n_cells, offsets=1.0, noise=0.3, seed=11):
    """Simulate ten unit-variance markers with staggered peaks and fixed offsets; `.obs` has the true phase."""
    rng = np.random.default_rng(seed)
    levels = offsets * rng.standard_normal(10)
    phase = rng.random(n_cells, dtype=np.float32)
    values = rng.standard_normal((n_cells, 10), dtype=np.float32)
    values *= noise
    for marker in range(10):
        values[:, marker] += levels[marker] + 2**0.5 * np.cos(2 * np.pi * (phase - marker / 10))
    adata = ad.AnnData(values, var=pd.DataFrame(index=MARKERS))
    adata.obs["phase"] = phase
    return adata


def simulate_slide(n_cells):
    adata = cs.datasets.tissue(n_cells, n_samples=1, rng=11)
    return adata, adata.obsm["spatial"], adata.obs["true_lineage"].cat.codes.to_numpy()


def make_correlation_benchmark(n_cells):
    adata, points, codes = simulate_slide(n_cells)

    def run_cytostate():
        cs.tl.spatial_correlation(adata, "true_lineage", key_added="out")
        table = adata.uns["out"]["table"].query("source == 'epithelial' and target == 'epithelial'")
        return table["correlation"].iloc[-1]

    def run_peer():
        tree, last = cKDTree(points, balanced_tree=False), np.empty(n_cells, dtype=np.int64)
        for part in np.array_split(tree.indices, n_cells // 50_000 + 1):  # in the tree's order, which is fastest
            last[part] = tree.query(points[part], 101, workers=N_CORES)[1][:, -1]
        return last

    return Benchmark(
        "tl.spatial_correlation",
        f"{n_cells:,} cells, 3 classes, k = 100",
        run_cytostate,
        "SciPy cKDTree query alone",
        run_peer,
        metric="correlation at k = 100",
        quality=float,
        peer_quality=lambda last: np.corrcoef(codes == 0, codes[last] == 0)[0, 1],
    )


@case
def spatial_correlation_large():
    return make_correlation_benchmark(1_000_000)
