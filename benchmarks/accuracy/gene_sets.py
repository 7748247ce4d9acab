"""Accuracy of component naming, gene matching and GSEA on the reference data.

Run as ``python -m benchmarks.accuracy.gene_sets [naming] [identifiers] [gsea]``.
"""

import os
import sys

import anndata as ad
import numpy as np
from scipy.stats import kstest

import cytostate as cs
from benchmarks.harness import IsolatedPeer, get_reference_path

TOPIC_COUNTS = {
    "validation/single_cell/neftel_gbm.h5ad": 12,
    "validation/single_cell/panc8.h5ad": 15,
    "validation/single_cell/mouse_endocrinogenesis.h5ad": 10,
    "data/pbmc3k.h5ad": 14,
    "data/kang_ifnb_2k.h5ad": 10,
}
N_SHUFFLES = 10


def load_dataset(path):
    data = ad.read_h5ad(get_reference_path(path))
    if "neftel" in path:
        data = data[data.obs["cell_class"] == "malignant"].copy()
        data.X = 10 * (2**data.X - 1)
    return data


def list_named_components(data, key, gene_sets, **options):
    """Return the new name and the top genes of each component that `tl.rename` names."""
    renamed = cs.tl.rename(cs.tl.enrich(data, key, gene_sets, copy=True, **options), key, copy=True)
    top = cs.get.top_genes(renamed, key, 4).drop(columns=data.uns[key]["names"], errors="ignore")
    return [f"{name} ({', '.join(genes)})" for name, genes in top.items()]


def report_naming():
    collections = {name: cs.datasets.load_gene_sets(name) for name in ("hallmark", "3ca_cancer", "reactome")}
    rng = np.random.default_rng(0)
    for path, n_topics in TOPIC_COUNTS.items():
        data, keys = load_dataset(path), ["titan"]
        cs.tl.titan(data, n_topics)
        if "neftel" in path:
            cs.tl.meta_programs(data, "patient")
            keys.append("meta_programs")
        data.X = None
        for key in keys:
            for collection, gene_sets in collections.items():
                named, n_shuffled = list_named_components(data, key, gene_sets), 0
                for _ in range(N_SHUFFLES):
                    data.var["shuffled"] = rng.permutation(data.var_names)
                    n_shuffled += len(list_named_components(data, key, gene_sets, gene_symbols="shuffled"))
                counts = f"{len(named)} of {len(data.uns[key]['names'])} named; {n_shuffled} in {N_SHUFFLES} shuffles"
                print(f"{path}, {key}, {collection}: {counts}", *named, sep="\n    ")


def report_identifiers():
    all_genes = {"all": sorted(set().union(*cs.datasets.load_gene_sets("hallmark").values()))}

    def count_matches(data):
        cs.tl.overall_expression(data, all_genes)
        return data.uns["overall_expression"]["table"]["n_found"].item()

    for path in ("data/pbmc3k.h5ad", "validation/single_cell/mouse_endocrinogenesis.h5ad"):
        data = load_dataset(path)
        before = count_matches(data)
        cs.pp.annotate_genes(data)
        print(f"{path}: {before} Hallmark genes match, and {count_matches(data)} after annotate_genes")
        data = data[:, data.var["ensembl_id"].notna() & ~data.var["ensembl_id"].duplicated()].copy()
        data = ad.AnnData(data.X, var={"var_names": data.var["ensembl_id"].astype(str).tolist()})
        cs.pp.annotate_genes(data)
        cs.tl.titan(data, TOPIC_COUNTS[path])
        cs.tl.annotate(data, "titan")
        flags = sorted(set(data.uns["titan_annotate"]["table"]["flags"]) - {""})
        print(f"    as Ensembl ids: {count_matches(data)};", flags, list_named_components(data, "titan", "hallmark"))


def report_gsea():
    data = load_dataset("data/kang_ifnb_2k.h5ad")
    cs.tl.titan(data, 10)
    for normal_scores in (False, True):
        cs.tl.enrich(data, "titan", "hallmark", method="gsea", normal_scores=normal_scores)
        entry = data.uns["titan_enrich"]
        table = entry["table"].set_index(["component", "gene_set"]).sort_index()
        interferon = table.xs("HALLMARK_INTERFERON_ALPHA_RESPONSE", level=1).nlargest(2, "overlap")
        print(f"normal_scores={normal_scores}, interferon topics:", interferon[["nes", "fdr"]].to_dict("list"))
    rankings = {
        name: dict(zip(r["gene"], r["metric"], strict=True))
        for name, r in entry["ranking"].groupby("component", observed=True)
    }
    sets = {name: rows["gene"].tolist() for name, rows in entry["members"].groupby("gene_set", observed=True)}
    peer = IsolatedPeer(["gseapy"], "enrichment", "run_gseapy_prerank", (rankings, sets)).measure()["answer"]
    differences = np.abs(table.loc[list(peer), ["es", "nes"]].to_numpy() - list(peer.values()))
    print(f"against gseapy, {len(peer)} tests: max ES difference {differences[:, 0].max():.1e},", end=" ")
    print(f"median NES difference {np.median(differences[:, 1]):.3f}")
    data.var["shuffled"] = np.random.default_rng(0).permutation(data.var_names)
    cs.tl.enrich(data, "titan", "reactome", method="gsea", gene_symbols="shuffled")
    pvalues = data.uns["titan_enrich"]["table"]["pvalue"]
    rates = {level: round(float((pvalues < level).mean()), 4) for level in (0.05, 0.01, 0.001)}
    print(f"shuffled genes, {len(pvalues):,} tests: {rates}, KS distance {kstest(pvalues, 'uniform').statistic:.3f}")


if __name__ == "__main__":
    os.environ["CYTOSTATE_DATA_DIR"] = str(get_reference_path("resources"))
    for name in sys.argv[1:] or ["naming", "identifiers", "gsea"]:
        globals()[f"report_{name}"]()
