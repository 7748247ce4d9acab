"""GMDF and Overall Expression."""

import os
import sys
from functools import partial

import anndata as ad
import numpy as np

import cytostate as cs
from benchmarks.harness import ROOT, Benchmark, case, get_reference_path
from benchmarks.peers import nmf_peers, pyliger_peer

sys.path.insert(0, str(ROOT / "tests"))
from cohort_helpers import match_modules, score_recovery

PAPER_SIZES = (9000, 7000, 5000, 4000, 3000, 2000, 1500, 1000, 500)


def simulate_paper_scale(rng=101, sizes=PAPER_SIZES):
    """33,000 cells x 2,000 genes in 9 cohorts, 15% non-zero."""
    return cs.datasets.cohorts(sizes, 2000, n_shared=5, n_specific=2, module_size=50, depth=350, rng=rng)


def build_fit_benchmark(adata, peer_name, run_peer, count_peer_matches, metric):
    return Benchmark(
        "tl.gmdf",
        "33,000 x 2,000, 9 cohorts, sparse (77 MB)",
        lambda: cs.tl.gmdf(adata, "cohort") or adata,
        peer_name,
        run_peer,
        metric=f"modules of {len(adata.uns['true_scopes'])} found, {metric}",
        quality=lambda fit: score_recovery(fit)["shared_found"] + score_recovery(fit)["specific_found"],
        peer_quality=count_peer_matches,
    )


def build_nmf_benchmark(peer_name, find_programs):
    """Plain NMF assigns no scope, so any of its programs may match a module."""
    adata = simulate_paper_scale()

    def count_peer_matches(programs):
        return match_modules(programs, adata.varm["true_programs"]).any(axis=0).sum()

    metric = "ours also with the right scope"
    return build_fit_benchmark(adata, peer_name, lambda: find_programs(adata.X), count_peer_matches, metric)


@case
def fit_paper_scale():
    adata = simulate_paper_scale()
    truth, liger = adata.uns["true_scopes"], pyliger_peer.prepare_datasets(adata, "cohort")

    def count_peer_matches(factors):
        scopes = ["shared", *(f"cohort={name}" for name in adata.obs["cohort"].cat.categories)]
        matches = [match_modules(programs, adata.varm["true_programs"]).any(axis=0) for programs in factors]
        return sum((is_matched & (truth == scope)).sum() for scope, is_matched in zip(scopes, matches, strict=True))

    run_peer = partial(pyliger_peer.run_inmf, liger, 6, adata.var_names)
    peer_name = "pyliger's HALS iNMF, a single run"
    return build_fit_benchmark(adata, peer_name, run_peer, count_peer_matches, "with the right scope")


@case
def fit_single_nmf():
    """The fastest setting of scikit-learn or nmf-torch that found every module."""
    find_programs = partial(nmf_peers.run_sklearn_nmf, n_components=32, init="random", max_iter=8)
    return build_nmf_benchmark("scikit-learn's NMF, a single run of 8 iterations", find_programs)


@case
def fit_consensus_nmf():
    n_workers = len(os.sched_getaffinity(0))
    find_programs = partial(nmf_peers.run_cnmf, n_components=32, n_runs=6, max_iterations=8, n_workers=n_workers)
    return build_nmf_benchmark("cNMF, 6 runs of 8 iterations", find_programs)


def load_log_pbmc(n_copies=1):
    import scanpy as sc

    adata = ad.read_h5ad(get_reference_path("data/pbmc3k.h5ad"))
    adata = ad.concat([adata] * n_copies, index_unique="-")
    adata.X = adata.X.astype(np.float32)
    sc.pp.filter_genes(adata, min_cells=3 * n_copies)
    sc.pp.normalize_total(adata, target_sum=1e5)
    sc.pp.log1p(adata, base=2)
    return adata


def build_signature_benchmark(adata, description):
    import scanpy as sc

    sets = cs.io.read_gmt(get_reference_path("data/hallmark.gmt"))
    signatures = {name: [gene for gene in genes if gene in adata.var_names] for name, genes in sets.items()}

    def run_peer():
        for name, genes in signatures.items():
            sc.tl.score_genes(adata, genes, score_name=name)

    run_cytostate = lambda: cs.tl.overall_expression(adata, signatures)  # noqa: E731
    return Benchmark(
        "tl.overall_expression",
        f"50 signatures, {description}",
        run_cytostate,
        "sc.tl.score_genes",
        run_peer,
    )


@case
def signatures_sparse():
    return build_signature_benchmark(load_log_pbmc(5), "13,500 x 13,714, sparse")
