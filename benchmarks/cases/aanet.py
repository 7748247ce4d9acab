"""Archetypal analysis, compared with ParTIpy's linear fit on a coreset."""

import numpy as np
from scipy.optimize import linear_sum_assignment

import cytostate as cs
from benchmarks.harness import Benchmark, IsolatedPeer, case
from cytostate._numerics.matching import match_columns

SEED = 4100


def make_partipy_peer(function, *args):
    return IsolatedPeer(["partipy==0.2.0"], "partipy_peer", function, args)


def make_simplex_benchmark(n_cells, model="auto", **options):
    adata = cs.datasets.curved_simplex(n_cells, 4, radius=2, rng=SEED, **options)

    def run_cytostate():
        cs.tl.aanet(adata, 4, use_rep="X", model=model)
        return adata.uns["aanet"]["archetypes"]

    def compute_vertex_error(fit_archetypes):
        distances = np.linalg.norm(fit_archetypes[:, None] - adata.varm["true_loadings"].T, axis=2)
        return distances[linear_sum_assignment(distances)].mean() / np.sqrt(adata.X.var(axis=0).sum())

    shape = f"curved simplex, {n_cells:,} x {adata.n_vars}, model={model!r}"
    peer_name, peer = "ParTIpy, linear, on a coreset", make_partipy_peer("find_archetypes", adata.X, 4)
    return Benchmark("tl.aanet", shape, run_cytostate, peer_name, peer, "vertex error", compute_vertex_error)


@case
def linear_peer():
    return make_simplex_benchmark(10_000)


@case
def large():
    return make_simplex_benchmark(50_000, n_features=20, noise=0.1)


@case
def large_linear():
    return make_simplex_benchmark(50_000, "linear", n_features=20, noise=0.1)


@case
def sparse_counts():
    adata = cs.datasets.curved_simplex(10_000, 4, counts=True, n_features=4000, rng=SEED)

    def run_cytostate():
        cs.tl.aanet(adata, 4)
        return adata.obsm["X_aanet"]

    def compute_correlation(affinities):
        return match_columns(adata.obsm["true_weights"], affinities)[1].mean()

    peer_name, peer = (
        "scanpy's PCA, depth regressed out, ParTIpy on a coreset",
        make_partipy_peer("affinities_from_counts", adata.X, 4),
    )
    return Benchmark(
        "tl.aanet", "sparse counts, 10,000 x 4,000", run_cytostate, peer_name, peer, "r", compute_correlation
    )


@case
def choose_number():
    adata = cs.datasets.curved_simplex(3000, 4, n_features=20, noise=0.1, rng=SEED)
    shape, peer = "curved simplex, 3,000 x 20; 2 to 8 archetypes", make_partipy_peer("select_count", adata.X)
    return Benchmark("tl.aanet", shape, lambda: cs.tl.aanet(adata, use_rep="X"), "ParTIpy's selection metrics", peer)


@case
def simplex_test():
    adata = cs.datasets.curved_simplex(2000, 4, n_features=20, noise=0.1, rng=SEED)
    cs.tl.aanet(adata, 4)

    def run_cytostate():
        cs.tl.simplex_test(adata, n_permutations=99)
        return adata.uns["aanet_simplex_test"]["table"]["pvalue"].item()

    peer = make_partipy_peer("t_ratio", adata.obsm["aanet_pca"][:, :3].copy(), 4, 99)
    shape = "2,000 cells, 4 archetypes, 99 permutations"
    return Benchmark("tl.simplex_test", shape, run_cytostate, "ParTIpy's t-ratio test", peer, "p", float)
