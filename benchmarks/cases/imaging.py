"""Gates, QC, lineage and the proliferation index."""

import tempfile

import anndata as ad
import numpy as np
from scipy import sparse
from sklearn.mixture import GaussianMixture

import cytostate as cs
from benchmarks.harness import Benchmark, case

GATED_MARKERS = ["Keratin", "E-cadherin", "CD45", "CD3D", "Vimentin", "Ki67", "PCNA", "MCM2", "p21"]
SIZES = {"1M": 1_000_000, "10,000": 10_000}


def make_tissue(size):
    return cs.datasets.tissue(SIZES[size], n_samples=8, rng=41)


def build_gate_benchmark(size, storage=np.ascontiguousarray, *, backed=False):
    adata = make_tissue(size)[:, GATED_MARKERS].copy()
    raw = np.ascontiguousarray(adata.X)
    adata.X = storage(raw)
    truth = (adata.obs["true_state"] == "proliferative").to_numpy()
    if backed:
        with tempfile.NamedTemporaryFile(suffix=".h5ad") as file:  # the open handle outlives the name
            adata.write_h5ad(file.name)
            adata = ad.read_h5ad(file.name, backed="r")

    def run_cytostate():
        cs.pp.normalize_markers(adata)
        return adata.layers["markers_normalized"]

    def run_peer():
        values = np.log2(raw + 1)
        for x in values.T:
            low, high = np.percentile(x, [0.1, 99.9])
            fit = GaussianMixture(2, random_state=0).fit(x[(x > low) & (x < high), None])
            grid = np.linspace(fit.means_.min(), fit.means_.max(), 1000)
            x -= grid[np.argmax(fit.predict(grid[:, None]) == fit.means_.argmax())]
            x /= np.ptp(fit.means_)
        return values

    def score_calls(values):
        return np.mean((values[:, GATED_MARKERS.index("PCNA")] > 0) == truth)

    description = f"{size} cells x 9 markers" + (", sparse" if sparse.issparse(adata.X) else ", backed" * backed)
    name = "scikit-learn GaussianMixture per marker"
    return Benchmark(
        "pp.normalize_markers", description, run_cytostate, name, run_peer, "PCNA called right", score_calls
    )


@case
def gates_large():
    return build_gate_benchmark("1M")


@case
def gates_backed():
    return build_gate_benchmark("1M", backed=True)
