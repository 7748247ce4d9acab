"""MAGIC, the mapping of spots, and DREMI."""

import anndata as ad
import numpy as np
from scipy import sparse

import cytostate as cs
from benchmarks.harness import Benchmark, IsolatedPeer, case, get_reference_path

# Later releases of scprep cap pandas, and with it NumPy and its BLAS, at versions that would slow the peer.
MAGIC = ["magic-impute==3.0.0", "graphtools==2.1.0", "scprep==1.1.0", "pandas<3"]


def load_pbmc3k():
    return ad.read_h5ad(get_reference_path("data/pbmc3k.h5ad"))


def simulate_cells(n_cells, seed=5):
    """Poisson draws, 9,000 a cell, from smoothed profiles of the 4,000 most expressed genes of PBMC 3k."""
    adata, rng = load_pbmc3k(), np.random.default_rng(seed)
    adata = cs.pp.magic(adata[:, np.argsort(-np.asarray(adata.X.sum(axis=0)).ravel())[:4000]], copy=True)
    profiles = adata.layers["magic"] ** 2
    profiles *= 9000 / profiles.sum(axis=1, keepdims=True)
    source_cells = np.array_split(rng.integers(adata.n_obs, size=n_cells), n_cells // 2000)
    return sparse.vstack([sparse.csr_matrix(rng.poisson(profiles[cells]), dtype=np.float32) for cells in source_cells])


def sqrt_normalize(counts):
    return (sparse.diags(1e4 / np.asarray(counts.sum(axis=1)).ravel()) @ counts).sqrt().astype(np.float32)


def split_molecules(counts, seed=7):
    """Two independent halves of every count, each normalised and square-rooted."""
    half = counts.copy()
    half.data = np.random.default_rng(seed).binomial(counts.data.astype(int), 0.5).astype(np.float32)
    half.eliminate_zeros()
    return sqrt_normalize(half), sqrt_normalize(counts - half)


def compute_held_out_error(smoothed, held_out):
    return np.mean(np.square(smoothed - held_out.toarray()), dtype=np.float64)


def build_magic_benchmark(counts, name, *, dense=False):
    values, held_out = split_molecules(counts)
    values = values.toarray() if dense else values

    def run_cytostate():
        adata = ad.AnnData(values)
        cs.pp.magic(adata)
        return adata.layers["magic"]

    return Benchmark(
        "pp.magic",
        f"{name}, {values.shape[0]:,} x {values.shape[1]:,}, {'dense' if dense else 'CSR'}, half of the molecules",
        run_cytostate,
        "magic-impute 3.0.0, float32",
        IsolatedPeer(MAGIC, "magic_peer", "run_magic", (values,)),
        "MSE on the other half",
        lambda smoothed: compute_held_out_error(smoothed, held_out),
    )


@case
def magic_small():
    return build_magic_benchmark(load_pbmc3k().X, "PBMC 3k")


@case
def magic_dense():
    return build_magic_benchmark(load_pbmc3k().X, "PBMC 3k", dense=True)


@case
def magic_large():
    return build_magic_benchmark(simulate_cells(20_000), "simulated from PBMC 3k")


def build_mapping_benchmark(n_spots):
    adata = load_pbmc3k()
    adata = adata[adata.obs["cell_type"].map(adata.obs["cell_type"].value_counts()).astype(int) > 100]
    cells, spots = adata[::2].copy(), cs.datasets.pseudospots(adata[1::2], "cell_type", n_spots, rng=13)
    labels = cells.obs["cell_type"].cat.codes.to_numpy()

    def run_cytostate():
        cs.tl.map_spots(spots, cells, "cell_type")
        return spots.obsm["X_cell_type"]

    return Benchmark(
        "tl.map_spots",
        f"{n_spots:,} pseudo-spots x {spots.n_vars:,}, {labels.max() + 1} types",
        run_cytostate,
        "FlashDeconv 0.2.0, tuned",
        IsolatedPeer(["flashdeconv==0.2.0"], "flashdeconv_peer", "deconvolve_spots", (spots.X, cells.X, labels)),
        metric="RMSE",
        quality=lambda fractions: np.sqrt(np.mean((fractions - spots.obsm["truth"]) ** 2)),
    )


@case
def map_spots_small():
    return build_mapping_benchmark(500)


@case
def map_spots_large():
    return build_mapping_benchmark(5000)


def build_dremi_benchmark(n_cells, n_genes):
    rng = np.random.default_rng(3)
    x = rng.gamma(2, size=n_cells)
    columns = np.sin(np.outer(np.linspace(0, 2, n_genes), x)) + 0.3 * rng.normal(size=(n_genes, n_cells))
    adata = ad.AnnData(columns.T.copy(), obs={"x": x})

    def run_cytostate():
        cs.tl.dremi(adata, "x", adata.var_names, n_permutations=0)
        return adata.uns["dremi"]["table"]["dremi"]

    peer = IsolatedPeer(MAGIC, "magic_peer", "run_dremi", (x, columns))
    return Benchmark(
        "tl.dremi", f"{n_genes} pairs, {n_cells:,} cells", run_cytostate, "scprep 1.1.0", peer, "mean bits", np.mean
    )


@case
def dremi_large():
    return build_dremi_benchmark(100_000, 10)
