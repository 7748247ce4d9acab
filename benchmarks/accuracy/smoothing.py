"""Accuracy of smoothing and of the mapping of spots.

Run as ``python -m benchmarks.accuracy.smoothing [molecules] [projection] [approximate] [labels] [archetypes]``.
"""

import sys
from unittest.mock import patch

import anndata as ad
import numpy as np

import cytostate as cs
from benchmarks.cases.smoothing import compute_held_out_error, load_pbmc3k, simulate_cells, split_molecules
from benchmarks.harness import get_reference_path
from cytostate._methods.smoothing import search
from cytostate._numerics import neighbors
from cytostate._numerics.matching import correlate_columns

METHODS = ["poisson", "standardize", "adversarial"]
TISSUES = {"pbmc3k": "cell_type", "kang_ifnb_4samples": "cell_type", "tnbc_wu2021_cid4465": "celltype_major"}


def read_dataset(name):
    return ad.read_h5ad(get_reference_path(f"data/{name}.h5ad"))


def compute_rmse(a, b):
    return np.sqrt(np.mean((a - b) ** 2))


def report_molecules():
    values, held_out = split_molecules(load_pbmc3k().X)
    print(f"unsmoothed {compute_held_out_error(values.toarray(), held_out):.4f}")
    print(f"gene means {compute_held_out_error(np.asarray(values.mean(axis=0)), held_out):.4f}")
    for t in (1, 2, 3, 5, "auto"):
        adata = cs.pp.magic(ad.AnnData(values), t=t, copy=True)
        print(f"t={t} ({adata.uns['magic']['t']}) {compute_held_out_error(adata.layers['magic'], held_out):.4f}")


def report_projection():
    for name, batch_key in [*((name, None) for name in TISSUES), ("kang_ifnb_4samples", "sample")]:
        fitted, new = read_dataset(name), read_dataset(name)
        cs.pp.magic(fitted, expression=False, batch_key=batch_key)
        cs.tl.aanet(fitted, 5)
        cs.tl.project(new, fitted, "aanet")
        minimum = correlate_columns(new.obsm["X_aanet"], fitted.obsm["X_aanet"]).diagonal().min()
        print(f"{name}, batches {batch_key}: minimum r {minimum:.3f}")


def report_approximate():
    """Compare approximate with exact neighbours: on real cells with lists of 8, and on 50,000 cells as they are."""
    inputs = {"kang_ifnb_2k": (read_dataset("kang_ifnb_2k").X, 8), "simulated": (simulate_cells(50_000), 256)}
    genes = [str(index) for index in range(0, 2000, 4)]
    for name, (counts, list_size) in inputs.items():
        values, held_out = split_molecules(counts)
        smoothed = []
        for limit in (0, counts.shape[0]):
            with (
                patch.object(search, "MAX_EXACT_POINTS", limit),
                patch.object(neighbors, "_POINTS_PER_LIST", list_size),
            ):
                smoothed.append(cs.pp.magic(ad.AnnData(values), genes=genes, copy=True).obsm["magic"].to_numpy())
        error = compute_rmse(*smoothed) / compute_rmse(smoothed[1], smoothed[1].mean(axis=0))
        approximate, exact = (compute_held_out_error(matrix, held_out[:, :2000:4]) for matrix in smoothed)
        print(f"{name}: relative error {error:.3f}; held-out MSE {approximate:.5f}, exact {exact:.5f}")


def report_labels():
    for name in ("pseudospots", "cellmix"):
        both = ad.read_h5ad(get_reference_path(f"expected/smoothing/mapping_{name}.h5ad"))
        cells = both[both.obs["set"] == "reference"].copy()
        cells.obs["type"] = cells.obsm["truth"].argmax(axis=1)
        for part in ("matched", "shifted"):
            spots = both[both.obs["set"] == part].copy()
            for method in METHODS:
                errors = []
                for seed in range(3 if method == "adversarial" else 1):
                    cs.tl.map_spots(spots, cells, "type", method=method, rng=seed)
                    errors.append(f"{compute_rmse(spots.obsm['X_type'], spots.obsm['truth']):.3f}")
                print(name, part, method, *errors)


def compute_oracle_affinities(pooling, cells):
    """Each cell's affinities, weighted by its counts relative to the counts expected from those affinities."""
    compute_affinities, counts = cells.obsm["X_aanet"], np.ravel(cells.X.sum(axis=1))
    weights = counts / np.exp(compute_affinities @ np.linalg.lstsq(compute_affinities, np.log(counts))[0])
    return pooling @ (compute_affinities * weights[:, None]) / (pooling @ weights)[:, None]


def report_archetypes():
    for name, column in TISSUES.items():
        adata = read_dataset(name)
        adata = adata[adata.obs[column].map(adata.obs[column].value_counts()).astype(int) > 60]
        training, held_out = (
            adata[half].copy() for half in np.array_split(np.random.default_rng(11).permutation(len(adata)), 2)
        )
        cs.tl.aanet(training, 5)
        cs.tl.project(held_out, training, "aanet")
        for shifted in (False, True):
            spots = cs.datasets.pseudospots(held_out, column, shifted=shifted, rng=12)
            truth = spots.obsm["cells"] @ held_out.obsm["X_aanet"] / np.asarray(spots.obsm["cells"].sum(axis=1))
            scores = [f"constant {compute_rmse(truth.mean(axis=0), truth):.3f}"]
            scores.append(f"oracle {compute_rmse(compute_oracle_affinities(spots.obsm['cells'], held_out), truth):.3f}")
            for method in METHODS:
                cs.tl.map_spots(spots, training, "aanet", method=method)
                r = correlate_columns(spots.obsm["X_aanet"], truth).diagonal()
                scores.append(
                    f"{method} {compute_rmse(spots.obsm['X_aanet'], truth):.3f} / {r.mean():.2f} ({r.min():.2f})"
                )
            print(name, "shifted" if shifted else "matched", *scores, sep="; ")


if __name__ == "__main__":
    cs.settings.progress = False
    for name in sys.argv[1:] or ["molecules", "projection", "approximate", "labels", "archetypes"]:
        globals()[f"report_{name}"]()
