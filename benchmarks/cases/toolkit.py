"""Tools that work on any component result."""

from functools import cache

import numpy as np

import cytostate as cs
from benchmarks.harness import Benchmark, IsolatedPeer, case


@cache
def get_fitted_data(n_cells=5000):
    data = cs.datasets.planted_topics(n_cells, 20, n_genes=5000, rng=41)
    cs.tl.titan(data, 20)
    return data


def make_enrich_benchmark(n_sets, package, requirement):
    data, rng = get_fitted_data(), np.random.default_rng(42)
    genes = cs.get.loadings(data, "titan").index.to_numpy()
    sets = {f"set{i}": rng.choice(genes, rng.integers(15, 200), replace=False).tolist() for i in range(n_sets)}
    top = cs.get.top_genes(data, "titan").to_dict("list")

    def run_cytostate():
        cs.tl.enrich(data, "titan", sets)
        return data.uns["titan_enrich"]["table"]["pvalue"].min()

    peer = IsolatedPeer([requirement], "enrichment", package, (top, sets, genes.tolist()))
    quality = ("minimum p", float) if requirement == "gseapy" else ()  # decoupler gives adjusted p-values only
    return Benchmark("tl.enrich", f"20 topics x {n_sets:,} sets", run_cytostate, requirement, peer, *quality)


@case
def enrich_50_gseapy():
    return make_enrich_benchmark(50, "run_gseapy", "gseapy")


@case
def enrich_5000_gseapy():
    return make_enrich_benchmark(5000, "run_gseapy", "gseapy")


@case
def enrich_50_decoupler():
    return make_enrich_benchmark(50, "run_decoupler", "decoupler")


@case
def enrich_5000_decoupler():
    return make_enrich_benchmark(5000, "run_decoupler", "decoupler")


@case
def gsea_gseapy():
    data, rng = cs.tl.titan(get_fitted_data(), 2, copy=True), np.random.default_rng(42)
    genes = cs.get.loadings(data, "titan").index.to_numpy()
    sets = {f"set{i}": rng.choice(genes, rng.integers(15, 200), replace=False).tolist() for i in range(100)}

    def run_cytostate():
        cs.tl.enrich(data, "titan", sets, method="gsea")
        return data.uns["titan_enrich"]["table"]["es"].abs().mean()

    run_cytostate()
    groups = data.uns["titan_enrich"]["ranking"].groupby("component", observed=True)
    rankings = {name: rows.set_index("gene")["metric"].to_dict() for name, rows in groups}
    return Benchmark(
        "tl.enrich",
        "GSEA, 2 topics x 100 sets",
        run_cytostate,
        "gseapy `prerank`",
        IsolatedPeer(["gseapy"], "enrichment", "run_gseapy_prerank", (rankings, sets)),
        metric="mean absolute ES",
        quality=float,
        peer_quality=lambda scores: np.mean([abs(es) for es, _ in scores.values()]),
    )
