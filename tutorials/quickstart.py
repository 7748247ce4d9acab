"""Run all six methods, print what they found, and save the results and one figure."""

import argparse
from pathlib import Path

import anndata as ad
import matplotlib.pyplot as plt
import numpy as np
import scanpy as sc

import cytostate as cs


def load_cells(path):
    """Real counts with a `cell_type`. Your own file is clustered if it has none."""
    cells = cs.datasets.pbmc() if path is None else ad.read_h5ad(path)
    cells.var_names_make_unique()
    cs.tl.titan(cells, 8)
    if "cell_type" not in cells.obs:
        cs.tl.assign(cells, "titan", key_added="cell_type")
    if "X_umap" not in cells.obsm:
        topics = ad.AnnData(cells.obsm["X_titan"])
        sc.pp.neighbors(topics)
        sc.tl.umap(topics)
        cells.obsm["X_umap"] = topics.obsm["X_umap"]
    return cells


def show_genes(data, key, title, notes=None):
    print(f"\n{title}")
    for name, genes in cs.get.top_genes(data, key, 6).items():
        print(f"  {name:<12} {' '.join(genes):<55} {(notes or {}).get(name, '')}".rstrip())


def find_archetypes(cells):
    cs.pp.magic(cells, expression=False)
    cs.tl.aanet(cells, 4)
    committed = {name: f"{n} cells committed" for name, n in cells.obs["aanet"].value_counts().items()}
    show_genes(cells, "aanet", "AAnet: the extreme states", committed)


def find_programs(cells, context):
    if context is None:
        # Without real cohorts, two random halves show that GMDF calls nothing specific that is not.
        context = "half"
        cells.obs[context] = np.random.default_rng(0).choice(["first", "second"], cells.n_obs)
    cs.tl.gmdf(cells, context, n_shared=5, n_specific=2)
    scopes = cells.uns["gmdf"]["programs"].set_index("component")["scope"].to_dict()
    show_genes(cells, "gmdf", f"GMDF: programs across the groups of {context!r}", scopes)


def deconvolve_mixtures(cells):
    common = cells.obs["cell_type"].value_counts().index[:4]
    bulk, reference = cs.datasets.bulk_mixtures(cells[cells.obs["cell_type"].isin(common)].copy(), "cell_type")
    cs.tl.xdec(bulk, reference=reference, reference_key="cell_type")
    proportions = cs.get.weights(bulk, "xdec")[list(bulk.uns["true_types"])]
    errors = np.sqrt(((proportions - bulk.obsm["true_proportions"]) ** 2).mean())
    print(f"\nXDec: {bulk.n_obs} bulk mixtures of these cells, with other cells as the reference")
    for name, error in errors.items():
        print(f"  {name:<30} mean proportion {proportions[name].mean():.2f}, error {error:.3f}")
    return bulk


def measure_proliferation():
    tissue = cs.datasets.tissue()
    cs.pp.normalize_markers(tissue)
    cs.tl.lineage(tissue)
    cs.tl.mpi(tissue)
    cs.tl.ccd_cmd(tissue, groupby="sample")
    print("\nMPI and ccD-CMD: a simulated tissue")
    print(cs.get.by_sample(tissue, ["mpi", "ccd_cmd"], "sample").round(2).to_string())
    return tissue


def draw_overview(cells, bulk, tissue):
    figure, axes = plt.subplots(2, 3, figsize=(18, 10), layout="constrained")
    cs.pl.simplex(cells, "aanet", color="cell_type", ax=axes[0, 0])
    cs.pl.heatmap(cells, "titan", "cell_type", ax=axes[0, 1])
    cs.pl.heatmap(cells, "gmdf", "cell_type", ax=axes[0, 2])
    cs.pl.composition(bulk, "xdec", ax=axes[1, 0])
    cs.pl.spatial(tissue, "mpi", samples="sample_1", ax=axes[1, 1])
    cs.pl.cycle_ring(tissue, groups="sample_1", ax=axes[1, 2])
    titles = ["AAnet: archetypes", "TITAN: topics", "GMDF: programs", "XDec: proportions", "MPI", "ccD-CMD"]
    for ax, title in zip(axes.flat, titles, strict=True):
        ax.set_title(title, fontweight="bold", pad=18)
    return figure


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("counts", nargs="?", help="an .h5ad file with raw counts (default: 700 blood cells)")
    parser.add_argument("--context", help="the column of .obs that names its cohorts or conditions")
    parser.add_argument("--output", type=Path, default=Path("quickstart_output"))
    options = parser.parse_args()

    print("The first run is slower, since it compiles the methods.")
    cells = load_cells(options.counts)
    show_genes(cells, "titan", f"TITAN: topics of {cells.n_obs:,} cells")
    find_archetypes(cells)
    find_programs(cells, options.context)
    bulk, tissue = deconvolve_mixtures(cells), measure_proliferation()

    options.output.mkdir(parents=True, exist_ok=True)
    for name, data in {"cells": cells, "bulk": bulk, "tissue": tissue}.items():
        data.write_h5ad(options.output / f"{name}.h5ad")
    draw_overview(cells, bulk, tissue).savefig(options.output / "overview.png", dpi=110)
    print(f"\nSaved cells.h5ad, bulk.h5ad, tissue.h5ad and overview.png in {options.output}")


if __name__ == "__main__":
    main()
