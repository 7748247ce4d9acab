"""Planted topics, their number, the prior and location: ``python -m benchmarks.accuracy.titan``."""

import anndata as ad
import numpy as np
from sklearn.metrics import adjusted_rand_score

import cytostate as cs
from benchmarks.cases.titan import load_pbmc_tokens
from benchmarks.harness import get_reference_path
from cytostate._methods.topics.selection import compute_held_out_perplexity
from cytostate._methods.topics.tokens import pack_rows
from cytostate._numerics.matching import correlate_columns, match_columns
from cytostate._numerics.row_blocks import RowBlocks

SEEDS = range(101, 106)


def compute_max_correlation(columns):
    return np.triu(correlate_columns(columns, columns), 1).max()


def evaluate_recovery():
    print("20 planted topics, 5 seeds: alpha, weakest and mean r with true usage, closest pair by genes and by cells")
    for alpha in (None, 50):
        correlations, by_genes, by_cells = [], [], []
        for seed in SEEDS:
            cells = cs.datasets.planted_topics(2000, 20, rng=seed)
            cs.tl.titan(cells, 20, alpha=alpha, rng=seed)
            correlations.append(match_columns(cells.obsm["true_weights"], cells.obsm["titan_theta"])[1])
            by_genes.append(compute_max_correlation(cells.varm["titan"]))
            by_cells.append(compute_max_correlation(cells.obsm["titan_theta"]))
        print(alpha, *(f"{x:.3f}" for x in (np.min(correlations), np.mean(correlations), max(by_genes), max(by_cells))))


def evaluate_selection():
    print("planted number, molecules a cell, numbers chosen on 3 seeds")
    for planted, library_size in [(5, 1000), (10, 1000), (20, 1000), (40, 1000), (13, 1000), (30, 1000), (20, 200)]:
        selected = []
        for seed in SEEDS[:3]:
            cells = cs.datasets.planted_topics(2000, planted, depth=library_size, rng=seed)
            cs.tl.titan(cells, rng=seed)
            selected.append(len(cells.uns["titan"]["names"]))
        print(planted, library_size, selected, flush=True)


def evaluate_prior():
    training, *test = load_pbmc_tokens()
    seen = np.flatnonzero(training.sum(axis=0))
    observed, hidden = (pack_rows(RowBlocks.from_matrix(part[:, seen])) for part in test)
    print("blood cells: K, held-out perplexity under the default alpha and under 50")
    for k in (10, 20, 50):
        fits = (cs.tl.titan(ad.AnnData(training), k, alpha=a, transform=None, copy=True) for a in (None, 50))
        models = [fit.uns["titan"]["model"] for fit in fits]
        print(k, [round(compute_held_out_perplexity(observed, hidden, m["loadings"], m["alpha"])) for m in models])


def evaluate_spatial():
    spots = ad.read_h5ad(get_reference_path("data/her2_breast_st_H1.h5ad"))
    shuffled, cells = spots.copy(), ad.read_h5ad(get_reference_path("data/pbmc3k.h5ad"))
    shuffled.X = spots.X[np.random.default_rng(0).permutation(spots.n_obs)]
    cells.obsm["spatial"] = np.random.default_rng(0).random((cells.n_obs, 2))
    print("spatial weight; adjusted Rand index of the largest topic, 5 seeds, with the regions of the HER2 section,")
    print("with them after shuffling expression among spots, and with the types of blood cells at random places")
    for weight in (0, 0.02, 0.05, 0.1, 0.2):
        options = {"spatial_key": "spatial", "spatial_weight": weight} if weight else {}
        inputs = (spots, 7, "region"), (shuffled, 7, "region"), (cells, 10, "cell_type")
        print(weight, *(f"{compute_mean_ari(*arguments, **options):.2f}" for arguments in inputs), flush=True)


def compute_mean_ari(data, k, column, **options):
    fits = (cs.tl.titan(data, k, rng=seed, copy=True, **options) for seed in SEEDS)
    return np.mean([adjusted_rand_score(data.obs[column], fit.obsm["X_titan"].argmax(axis=1)) for fit in fits])


def evaluate_projection():
    cells = ad.read_h5ad(get_reference_path("data/pbmc3k.h5ad"))
    model = cs.tl.titan(cells, 10, copy=True)
    print("pbmc3k, K = 10: share of cells whose largest projected score is their fitted topic's: all, B cells alone")
    for method in ("fold_in", "module_score"):
        fractions = []
        for rows in (slice(None), (cells.obs["cell_type"] == "B").to_numpy()):
            scores = cs.tl.project(cells[rows], model, "titan", method=method, copy=True).obsm["X_titan"]
            fractions.append(np.mean(scores.argmax(axis=1) == model.obsm["X_titan"][rows].argmax(axis=1)))
        print(method, *(f"{fraction:.3f}" for fraction in fractions))


if __name__ == "__main__":
    cs.settings.progress = False
    evaluate_recovery()
    evaluate_selection()
    evaluate_prior()
    evaluate_spatial()
    evaluate_projection()
