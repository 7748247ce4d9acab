"""Deconvolution and pseudobulk."""

import warnings

import anndata as ad
import numpy as np
import pandas as pd
from scipy import sparse
from scipy.optimize import nnls

import cytostate as cs
from benchmarks.accuracy.xdec import PEER_REQUIREMENTS, load_blood_cells, load_cohorts, make_peer, score_peer
from benchmarks.harness import Benchmark, IsolatedPeer, case, get_reference_path
from cytostate._methods.deconvolution.transform import fit_unit_scale


def fit_one_start(data, k, **options):
    cs.tl.xdec(data, k, flavor="paper", n_starts=1, n_bootstrap=0, rng=3, **options)
    return data.uns["xdec"]["rss"]


def load_tcga():
    data = ad.read_h5ad(get_reference_path("data/xdec_tcga_brca_323.h5ad"))
    return data, fit_unit_scale(data.X.astype(np.float64), "genes")[1]


def fit_nmf(values, k):
    from sklearn.decomposition import NMF

    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # it stops at its default limit of iterations
        return NMF(k, random_state=0).fit(values).reconstruction_err_ ** 2


@case
def tcga_nmf():
    data, values = load_tcga()
    return Benchmark(
        "tl.xdec, one start",
        "TCGA-BRCA, 1,218 x 323, k = 9",
        lambda: fit_one_start(data, 9, quantile="genes"),
        "scikit-learn NMF (fewer constraints; given the transformed values)",
        lambda: fit_nmf(values, 9),
        metric="RSS",
        quality=float,
    )


@case
def reference_free_large():
    bulk, _ = cs.datasets.bulk_mixtures(n_samples=5000, n_types=8, n_genes=1000, n_cells=100, rng=21)
    values = fit_unit_scale(bulk.X / bulk.X.sum(axis=1, keepdims=True, dtype=np.float64))[1]
    return Benchmark(
        "tl.xdec, one start",
        "simulated, 5,000 x 1,000, k = 8",
        lambda: fit_one_start(bulk, 8),
        "scikit-learn NMF (fewer constraints; given the transformed values)",
        lambda: fit_nmf(values, 8),
        metric="RSS",
        quality=float,
    )


def mix_blood_cells(n_samples):
    return cs.datasets.bulk_mixtures(load_blood_cells(), n_samples=n_samples, rng=22)


def make_guided_benchmark(bulk, cells, peer_name, peer):
    def run_cytostate():
        cs.tl.xdec(bulk, reference=cells, reference_key="cell_type", n_bootstrap=0)
        return bulk.obsm["X_xdec"]

    return Benchmark(
        "tl.xdec, guided",
        f"{bulk.n_obs:,} sums of blood cells x 13,714, 9 types, sparse reference",
        run_cytostate,
        peer_name,
        peer,
        metric="RMSE",
        quality=lambda estimate: np.sqrt(np.mean((estimate - bulk.obsm["true_proportions"]) ** 2)),
    )


@case
def guided_large():
    bulk, cells = mix_blood_cells(1000)

    def run_peer():
        members = pd.get_dummies(cells.obs["cell_type"]).to_numpy(float)
        means = cells.X.T @ (members / members.sum(axis=0) / np.asarray(cells.X.sum(axis=1)))
        abundances = np.array([nnls(means, sample)[0] for sample in bulk.X])
        return abundances / abundances.sum(axis=1, keepdims=True)

    return make_guided_benchmark(bulk, cells, "scipy nnls on class means", run_peer)


@case
def guided_rectangle():
    bulk, cells = mix_blood_cells(30)
    # The truth is RNA fractions, and no class is missing. The search for cutoffs takes most of the default time.
    options = {"correct_mrna_bias": False, "correct_unknown_fraction": False, "optimize_cutoffs": False}
    arguments = (
        bulk.X,
        cells.X.toarray(),
        cells.obs["cell_type"].cat.codes.map("{:02}".format).tolist(),
        cells.var_names.tolist(),
        options,
    )
    peer = IsolatedPeer(PEER_REQUIREMENTS, "deconvolution", "run_rectangle", arguments)
    return make_guided_benchmark(bulk, cells, "Rectangle 1.7.0, tuned", peer)


def make_peer_benchmark(function, peer_name):
    cohort = load_cohorts()["dong" if function == "run_bayesprism" else "segerstolpe_baron"]
    return Benchmark(
        "tl.xdec, guided",
        f"{cohort.bulk.n_obs} x {cohort.bulk.n_vars:,}, {cohort.reference.n_obs} reference cells",
        cohort.fit_samples,
        peer_name,
        make_peer(function, cohort),
        metric="RMSE",
        quality=lambda fit: cohort.score_fit(fit)["rmse"],
        peer_quality=lambda fractions: score_peer(cohort, fractions),
    )


@case
def rectangle():
    return make_peer_benchmark("run_rectangle", "Rectangle 1.7.0")


@case
def bayesprism():
    return make_peer_benchmark("run_bayesprism", "BayesPrism (Python port 0.1.0; our marker genes, 100 steps)")


def make_labelled_counts(n_cells, n_genes, per_cell, n_groups):
    rng = np.random.default_rng(27)
    stride = n_genes // per_cell
    columns = rng.integers(stride, size=(n_cells, per_cell), dtype=np.int32) + stride * np.arange(per_cell, dtype="i4")
    counts = rng.integers(1, 6, columns.size, dtype=np.int8).astype(np.float32)
    matrix = sparse.csr_matrix((counts, columns.ravel(), per_cell * np.arange(n_cells + 1)), (n_cells, n_genes))
    groups = pd.Categorical(rng.integers(n_groups, size=n_cells).astype(str))
    return ad.AnnData(matrix, pd.DataFrame({"sample": groups}).rename(index=str))


def make_pseudobulk_benchmark(cells, label):
    import scanpy as sc

    return Benchmark(
        "pp.pseudobulk",
        label,
        lambda: cs.pp.pseudobulk(cells, "sample").X,
        "scanpy get.aggregate",
        lambda: sc.get.aggregate(cells, "sample", "sum").layers["sum"],
        metric="total",
        quality=lambda sums: float(sums.sum(dtype=np.float64)),
    )


@case
def pseudobulk_large():
    return make_pseudobulk_benchmark(
        make_labelled_counts(100_000, 20_000, 1000, 100), "100,000 x 20,000 sparse, 100 groups"
    )


@case
def pseudobulk_decoupler():
    import decoupler

    cells = make_labelled_counts(20_000, 20_000, 1000, 50)
    return Benchmark(
        "pp.pseudobulk",
        "20,000 x 20,000 sparse, 50 groups",
        lambda: cs.pp.pseudobulk(cells, "sample").X,
        "decoupler pp.pseudobulk",
        lambda: decoupler.pp.pseudobulk(cells, "sample", None, skip_checks=True).X,
        metric="total",
        quality=lambda sums: float(sums.sum(dtype=np.float64)),
    )
