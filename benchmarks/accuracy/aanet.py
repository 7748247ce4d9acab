"""Accuracy of tl.aanet and tl.simplex_test: ``python -m benchmarks.accuracy.aanet [section ...]``."""

import sys
import warnings
from itertools import product

import anndata as ad
import numpy as np
import pandas as pd
import scanpy as sc
from scipy import sparse
from scipy.linalg import helmert

import cytostate as cs
from benchmarks.harness import get_reference_path
from cytostate._numerics.matching import match_columns
from cytostate.datasets._curved_simplex import wrap_on_sphere

SEED = 7000
CELL_TYPES = ["CD14+ Mono", "B", "NK", "Naive CD4 T", "FCGR3A+ Mono"]


def embed_linearly(affinities):
    return affinities @ helmert(affinities.shape[1]).T


def apply_saddle(affinities, rng):
    points = embed_linearly(affinities)
    forms = rng.standard_normal((2, points.shape[1], points.shape[1]))
    return np.hstack([points, 0.7 * np.einsum("ni,fij,nj->nf", points, forms, points)])


def apply_roll(affinities, rng):
    points = embed_linearly(affinities) @ np.linalg.qr(rng.standard_normal((affinities.shape[1] - 1,) * 2))[0]
    return np.column_stack([np.sin(3 * points[:, 0]) / 3, np.cos(3 * points[:, 0]) / 3, points[:, 1:]])


def apply_wave(affinities, rng):
    points = embed_linearly(affinities)
    direction = rng.standard_normal(points.shape[1])
    return np.column_stack([points, 0.2 * np.sin(5 * points @ direction / np.linalg.norm(direction))])


def apply_tanh(affinities, rng):
    return np.tanh(affinities @ (1.5 * rng.standard_normal((affinities.shape[1], 20))) + rng.standard_normal(20))


def apply_logarithm(affinities, rng):
    return np.log1p(affinities @ rng.lognormal(1, 1.5, (affinities.shape[1], 20)))


def make_sphere_map(radius):
    return lambda affinities, rng: wrap_on_sphere(affinities, radius)


NONLINEARITIES = {f"sphere, radius {radius}": make_sphere_map(radius) for radius in (0.5, 2, 5)}
NONLINEARITIES |= {
    nonlinearity.__name__.removeprefix("apply_"): nonlinearity
    for nonlinearity in (apply_saddle, apply_roll, apply_wave, apply_tanh, apply_logarithm)
}


def simulate_simplex(nonlinearity, k, n_cells, noise, rng, squeeze=1, probes=None):
    """Cells in 20 dimensions, with noise as a fraction of the first component's sd; their affinities and archetypes.

    `probes` are affinities whose noise-free coordinates are returned instead of the archetypes.
    """
    affinities = rng.dirichlet(np.ones(k), n_cells)
    points = nonlinearity(np.vstack([affinities, np.eye(k) if probes is None else probes]), rng)
    points -= points[:n_cells].mean(axis=0)
    _, extent, axes = np.linalg.svd(points[:n_cells], full_matrices=False)
    points = points @ axes.T * np.sqrt(n_cells) / extent[0]
    points[:, k - 2] *= squeeze
    points = points @ np.linalg.qr(rng.standard_normal((20, points.shape[1])))[0].T
    clean, vertices = np.split(points, [n_cells])
    cells = clean + noise * rng.standard_normal((n_cells, 20))
    return ad.AnnData(cells.astype(np.float32)), affinities, vertices, np.sqrt(clean.var(axis=0).sum())


def compute_scores(adata, truth, vertices=None, scale=1):
    weights = adata.obsm["X_aanet"]
    order, r = match_columns(truth, weights)
    scores = {"r": r.mean(), "MAE": np.abs(weights[:, order] - truth).mean()}
    if vertices is not None:
        scores["vertex"] = np.linalg.norm(adata.uns["aanet"]["archetypes"][order] - vertices, axis=1).mean() / scale
    return scores


def compare_with_linear(adata, truth, *vertices, **options):
    cs.tl.aanet(adata, truth.shape[1], model="linear", **options)
    linear = {f"linear {name}": value for name, value in compute_scores(adata, truth, *vertices).items()}
    cs.tl.aanet(adata, truth.shape[1], **options)
    return compute_scores(adata, truth, *vertices) | linear | {"weight": adata.uns["aanet"]["network_weight"]}


def evaluate_nonlinear():
    rows = []
    for i, (nonlinearity, k, noise) in enumerate(product(NONLINEARITIES, (3, 4, 5), (0, 0.1))):
        simulated = simulate_simplex(NONLINEARITIES[nonlinearity], k, 5000, noise, np.random.default_rng(SEED + i))
        rows.append(
            {"nonlinearity": nonlinearity, "k": k, "noise": noise, **compare_with_linear(*simulated, use_rep="X")}
        )
    return pd.DataFrame(rows)


def evaluate_upper_bound():
    """Score the posterior mean under the true model on the noisy data sets: an upper bound on r."""
    rows = []
    for i, (nonlinearity, k, noise) in enumerate(product(NONLINEARITIES, (3, 4, 5), (0, 0.1))):
        if not noise:
            continue
        probes = np.random.default_rng(0).dirichlet(np.ones(k), 100_000).astype(np.float32)
        adata, truth, probe_points, _ = simulate_simplex(
            NONLINEARITIES[nonlinearity], k, 5000, noise, np.random.default_rng(SEED + i), 1, probes
        )
        probe_points, means = probe_points.astype(np.float32), []
        for cells in np.split(adata.X, 50):
            logs = (cells @ probe_points.T - np.square(probe_points).sum(axis=1) / 2) / noise**2
            weights = np.exp((logs - logs.max(axis=1, keepdims=True)).clip(-60))
            means.append(weights @ probes / weights.sum(axis=1, keepdims=True))
        rows.append({"nonlinearity": nonlinearity, "k": k, "r": match_columns(truth, np.vstack(means))[1].mean()})
    return pd.DataFrame(rows)


def simulate_mixed_counts(source, k, concentration, n_batches, n_cells, rng, size_range=10, first_size_factor=1):
    """Mix the mean profiles of PBMC types as Poisson counts. `first_size_factor` scales the first type."""
    profiles = np.vstack([source.X[(source.obs["cell_type"] == name).to_numpy()].sum(axis=0).A for name in CELL_TYPES])
    profiles = profiles[:k] / profiles[:k].sum(axis=1, keepdims=True)
    affinities, batch = rng.dirichlet(np.full(k, concentration), n_cells), rng.integers(n_batches, size=n_cells)
    rates = affinities @ profiles[:, np.argsort(-profiles.mean(axis=0))[:1500]]
    rates *= np.exp(np.outer(batch, 0.4 * rng.standard_normal(1500)))
    library_sizes = 1000 * size_range ** rng.random((n_cells, 1)) * first_size_factor ** affinities[:, :1]
    rates *= library_sizes / rates.sum(axis=1, keepdims=True)
    adata = ad.AnnData(sparse.csr_matrix(rng.poisson(rates).astype(np.float32)))
    adata.obs["batch"] = pd.Categorical(batch)
    return adata, affinities


def evaluate_counts():
    source, rows = ad.read_h5ad(get_reference_path("data/pbmc3k.h5ad")), []
    for i, (k, concentration, n_batches) in enumerate(product((3, 4, 5), (1, 0.5), (1, 2))):
        adata, truth = simulate_mixed_counts(source, k, concentration, n_batches, 5000, np.random.default_rng(SEED + i))
        setting = {"k": k, "Dirichlet": concentration, "batches": n_batches}
        rows.append({"input": "counts", **setting, **compare_with_linear(adata, truth, batch_key="batch")})
        cs.pp.magic(adata, expression=False)
        rows.append({"input": "smoothed", **setting, **compare_with_linear(adata, truth, batch_key="batch")})
    return pd.DataFrame(rows).sort_values("input", kind="stable")


def evaluate_rna_mixture():
    adata = ad.read_h5ad(get_reference_path("data/rnamix_celseq2.h5ad"))
    truth = adata.obs[["H2228_prop", "H1975_prop", "HCC827_prop"]].to_numpy()
    rows = [{"input": "counts", **compare_with_linear(adata, truth)}]
    cs.pp.magic(adata, expression=False)
    return pd.DataFrame([*rows, {"input": "smoothed", **compare_with_linear(adata, truth)}])


def iter_library_size_datasets():
    """Yield data sets with the proportions or labels that their affinities should match."""
    pbmc = ad.read_h5ad(get_reference_path("data/pbmc3k.h5ad"))
    for i, (k, extent, first) in enumerate(product((3, 4, 5), (2.5, 10), (1, 4.5))):
        rng = np.random.default_rng(3 * SEED + i)
        yield (
            f"simulated, {first} times the RNA at one corner",
            *simulate_mixed_counts(pbmc, k, 1, 1, 2000, rng, extent, first),
        )
    tumour = ad.read_h5ad(get_reference_path("data/tnbc_wu2021_cid4465.h5ad"))
    for name, adata, column, kinds in [
        ("PBMC 3k", pbmc, "cell_type", "(CD4 T|^B|NK|CD14|FCGR3A)"),
        ("its myeloid cells", pbmc, "cell_type", "(CD14|FCGR3A|DC)"),
        ("datasets.pbmc", cs.datasets.pbmc(), "cell_type", r"(CD14|CD19|CD56|Dendritic|^CD(?=[48]\+))"),
        ("breast tumour", tumour, "celltype_major", "(CAFs|Cancer|Endothelial|Myeloid|PVL|Plasmablasts|T-cells)"),
    ]:
        labels = adata.obs[column].astype(str).str.extract(kinds)[0]
        yield name, adata[labels.notna()].copy(), pd.get_dummies(labels.dropna()).to_numpy(dtype=float)


def compute_scanpy_pca(adata):
    adata = adata.copy()
    sc.pp.normalize_total(adata, target_sum=1e4)
    sc.pp.log1p(adata)
    sc.pp.highly_variable_genes(adata, n_top_genes=min(2000, adata.n_vars), subset=True)
    return sc.pp.pca(sc.pp.scale(adata.X.toarray(), max_value=10), 30, svd_solver="randomized")


def evaluate_library_size():
    def compute_correlation(adata, truth, **options):
        cs.tl.aanet(adata, truth.shape[1], **options)
        return compute_scores(adata, truth)["r"]

    rows = []
    for name, adata, truth in iter_library_size_datasets():
        totals = adata.X.sum(axis=1).A1
        adata.obs = adata.obs.assign(
            total_counts=totals, log=np.log(totals), square=np.log(totals / totals.mean()) ** 2
        )
        choices, row = {"default": "depth", "kept": None, "regressed": ["log", "square"]}, {"cells": name}
        row |= {key: compute_correlation(adata, truth, covariates=value) for key, value in choices.items()}
        bare = ad.AnnData(obs=adata.obs[["total_counts"]], obsm={"X_pca": compute_scanpy_pca(adata)})
        rows.append(row | {"PCA, no counts": compute_correlation(bare, truth)})
    return pd.DataFrame(rows).groupby("cells", sort=False).mean().reset_index()


def evaluate_selection():
    source, rows = ad.read_h5ad(get_reference_path("data/pbmc3k.h5ad")), []
    for i, (kind, _) in enumerate(product(("regular", "squeezed", "noisy", "counts"), range(12))):
        rng = np.random.default_rng(2 * SEED + i)
        k, n_cells = int(rng.integers(3, 6 if kind == "counts" else 7)), int(rng.choice([600, 2000, 5000]))
        nonlinearity = rng.choice(list(NONLINEARITIES))
        if kind == "counts":
            adata, nonlinearity = simulate_mixed_counts(source, k, 1, 1, n_cells, rng)[0], "counts"
        else:
            noise = rng.uniform(0.2, 0.3) if kind == "noisy" else 0.05
            squeeze = rng.choice([0.35, 0.6]) if kind == "squeezed" else 1
            adata = simulate_simplex(NONLINEARITIES[nonlinearity], k, n_cells, noise, rng, squeeze)[0]
        cs.tl.aanet(adata, model="linear")
        selected = len(adata.uns["aanet"]["names"])
        rows.append(
            {
                "kind": kind,
                "nonlinearity": nonlinearity,
                "cells": n_cells,
                "k": k,
                "chosen": selected,
                "right": selected == k,
            }
        )
    return pd.DataFrame(rows)


def evaluate_simplex_test():
    def sample_ball(k, rng):
        points = rng.standard_normal((1000, k + 1))
        return (points / np.linalg.norm(points, axis=1, keepdims=True))[:, : k - 1]

    def make_simplex_sampler(radius, noise):
        return lambda k, rng: simulate_simplex(make_sphere_map(radius), k, 1000, noise, rng)[0].X

    samplers = {
        "Gaussian": lambda k, rng: rng.standard_normal((1000, 10)) * 0.7 ** np.arange(10),
        "heavy tails": lambda k, rng: rng.standard_normal((1000, k)) / np.sqrt(rng.chisquare(5, (1000, 1))),
        "ball": sample_ball,
        "skewed box": lambda k, rng: rng.beta(2, 5, (1000, k)) * 0.7 ** np.arange(k),
        "simplex, radius 0.5, noise 0.1": make_simplex_sampler(0.5, 0.1),
        "simplex, radius 0.5, noise 0.3": make_simplex_sampler(0.5, 0.3),
        "simplex, radius 2, noise 0.1": make_simplex_sampler(2, 0.1),
        "simplex, radius 5, noise 0.1": make_simplex_sampler(5, 0.1),
    }
    rows = []
    for i, (distribution, k, _) in enumerate(product(samplers, (3, 4, 5), range(7))):
        adata = ad.AnnData(samplers[distribution](k, np.random.default_rng(SEED + i)).astype(np.float32))
        cs.tl.aanet(adata, k, use_rep="X", model="linear")
        cs.tl.simplex_test(adata, n_permutations=39, rng=i)
        pvalues = adata.uns["aanet_simplex_test"]["table"].filter(like="pvalue").iloc[0]
        rows.append({"distribution": distribution, "runs": 1, **(pvalues <= 0.05)})
    return pd.DataFrame(rows).groupby("distribution", sort=False).sum().reset_index()


if __name__ == "__main__":
    warnings.filterwarnings("ignore", "The cells form separate clusters|The selection stopped")
    sections = {
        section.__name__.removeprefix("evaluate_"): section
        for section in (
            evaluate_nonlinear,
            evaluate_upper_bound,
            evaluate_counts,
            evaluate_rna_mixture,
            evaluate_library_size,
            evaluate_selection,
            evaluate_simplex_test,
        )
    }
    for name in sys.argv[1:] or sections:
        print(f"\n{name}\n{sections[name]().round(4).to_string(index=False)}", flush=True)
