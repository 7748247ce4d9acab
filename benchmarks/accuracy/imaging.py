"""Accuracy of the default gates, lineage and coherence on annotated slides, and on simulated noise.

Pass the names of the measurements to run, such as ``gates lineage``; by default all are run.
"""

import itertools
import sys
import warnings
from unittest import mock

import anndata as ad
import numpy as np
import pandas as pd
from scipy.stats import spearmanr

import cytostate as cs
from benchmarks.harness import get_reference_path
from cytostate._domain.marker_names import get_canonical_name
from cytostate._methods.imaging import cohort, lineage_inference, thresholding

LINEAGE_STUDIES = ["codex_colorectal", "qupath_tma", "cycif_cell_lines", "cosmx_tonsil_protein"]
GATE_STUDIES = ["cycif_ovarian", "halo_tma", *LINEAGE_STUDIES, "exemplar"]
NOISE = {
    "lognormal": lambda rng, shape: rng.lognormal(6, 0.3, shape),
    "wide lognormal": lambda rng, shape: rng.lognormal(6, 0.5, shape),
    "normal": lambda rng, shape: rng.normal(200, 40, shape),
    "gamma": lambda rng, shape: rng.gamma(3, 50, shape),
    "subtracted and clipped": lambda rng, shape: rng.normal(0, 30, shape).clip(0),
    "exponential": lambda rng, shape: rng.exponential(0.3, shape),
    "uniform": lambda rng, shape: rng.uniform(100, 300, shape),
    "Poisson": lambda rng, shape: rng.poisson(3, shape),
}


def load_study(name):
    if name != "exemplar":
        return ad.read_h5ad(get_reference_path(f"validation/imaging/{name}.h5ad"))
    adata = cs.io.read_cells(get_reference_path("data/mcmicro_exemplar001_cells.csv.gz"))
    gates = pd.read_csv(get_reference_path("data/mcmicro_exemplar001_manual_gates.csv"), index_col=0).iloc[:, 0]
    adata = adata[:, gates.index].copy()
    adata.obsm["truth"] = (np.log1p(adata.to_df()) > gates).astype(float)
    return adata


def split_into_fields(adata):
    """Label each core, or each of 3 x 3 tiles of a slide, as a sample. Without coordinates the split is arbitrary."""
    fields = adata.obs["core"] if "core" in adata.obs else np.arange(adata.n_obs) % 9
    if "core" not in adata.obs and "spatial" in adata.obsm:
        ranks = pd.DataFrame(adata.obsm["spatial"]).groupby(adata.obs["sample"].to_numpy()).rank(pct=True)
        fields = np.ceil(3 * ranks.to_numpy()) @ [3, 1]
    adata.obs["sample"] = adata.obs["sample"].astype(str) + "_" + np.asarray(fields).astype(str)


def subtract_median(adata):
    values = adata.to_df()
    adata.X = (values - values.groupby(adata.obs["sample"], observed=True).transform("median")).clip(lower=0).to_numpy()


def normalize_copy(adata, transform=None, **options):
    result = adata.copy()
    if transform is not None:
        transform(result)
    cs.pp.normalize_markers(result, **options)
    return result


def score_calls(adata, normalized):
    """Return the Matthews correlation of each pair of slide and marker that has at least 10 positive cells."""
    calls, scores = normalized.to_df("markers_normalized") > 0, {}
    for sample, truth in adata.obsm["truth"].groupby(adata.obs["sample"], observed=True):
        for marker in truth.columns[truth.sum() >= 10]:
            expected = truth[marker].dropna()
            scores[sample, marker] = np.nan_to_num(expected.corr(calls[marker][expected.index]))
    return pd.Series(scores)


def score_lineage(normalized, **options):
    cs.tl.lineage(normalized, **options)
    obs = normalized.obs.dropna(subset="true_lineage")
    return np.mean(obs["lineage"].astype(str) == obs["true_lineage"].astype(str))


def append_mean(rows):
    table = pd.DataFrame(rows).T
    return pd.concat([table, table.mean().to_frame("mean").T])


def measure_gates():
    variants = {"slides": None, "fields": split_into_fields, "median subtracted": subtract_median}
    rows = {}
    for name in GATE_STUDIES:
        adata = load_study(name)
        rows[name] = {key: score_calls(adata, normalize_copy(adata, step)).mean() for key, step in variants.items()}
    return append_mean(rows)


def measure_lineage():
    rows = {}
    for name in LINEAGE_STUDIES:
        adata = load_study(name)
        is_stromal = np.array([get_canonical_name(marker) in ("aSMA", "vimentin") for marker in adata.var_names])
        slides, partial = normalize_copy(adata), normalize_copy(adata[:, ~is_stromal])
        rows[name] = {
            "rules only": score_lineage(slides, infer=False),
            "default": score_lineage(slides),
            "fields": score_lineage(normalize_copy(adata, split_into_fields)),
            "no stromal marker": score_lineage(partial),
            "stromal cells then other": (
                partial.obs["lineage"][adata.obs["true_lineage"] == "stromal"] == "other"
            ).mean(),
        }
    return append_mean(rows)


def measure_transfer():
    adata, rows = load_study("cycif_ovarian"), {}
    gates = pd.read_csv(get_reference_path("validation/imaging/exports/gates_wide.csv"), index_col=0)
    automatic = score_calls(adata, normalize_copy(adata))
    for source, target in itertools.permutations(gates.index):
        transferred = score_calls(adata, normalize_copy(adata, gates=gates.loc[[source]], gate_scale="log1p"))
        rows[target] = {"automatic": automatic[target].mean(), "transferred": transferred[target].mean()}
    return append_mean(rows)


def measure_cross_validation():
    """Select each constant on all studies but one, from values around its default, and score the held-out study."""
    studies = {name: load_study(name) for name in GATE_STUDIES}
    weights = [np.multiply(thresholding.COST_WEIGHTS, step) for step in itertools.product([2 / 3, 1, 1.5], repeat=3)]
    grids = [
        (thresholding, "COST_WEIGHTS", weights),
        (thresholding, "_ABUNDANT_DISTANCE_FACTOR", [1, 1.5, 2, 3]),
        (thresholding, "MIN_TAIL_SDS", [6, 10, 15]),
        (cohort, "PRIOR_CELLS", [300, 1000, 3000, 10_000]),
        (lineage_inference, "LOG_ODDS_EXHAUSTIVE", [2, 5, 7, 10]),
    ]

    def score_study(adata, module):
        normalized = normalize_copy(adata)
        return score_lineage(normalized) if module is lineage_inference else score_calls(adata, normalized).mean()

    rows = {}
    for module, constant, values in grids:
        names, scores = LINEAGE_STUDIES if module is lineage_inference else GATE_STUDIES, []
        for value in values:
            with mock.patch.object(module, constant, value):
                scores.append({name: score_study(studies[name], module) for name in names})
        table = pd.DataFrame(scores)
        held_out = [table[name][table.drop(columns=name).mean(axis=1).idxmax()] for name in names]
        rows[constant] = {"held out": np.mean(held_out), **table.mean(axis=1).agg(["min", "max"])}
    return pd.DataFrame(rows).T


def measure_coherence():
    adata, rows = load_study("rpe_4i"), {}
    for name, mask in {"cycling": adata.obs["phase"] != "G0", "G1": adata.obs["phase"] == "G1"}.items():
        cs.tl.ccd_cmd(adata, mask_obs=mask)
        correlation = spearmanr(adata.obs["ccd_cmd_time"][mask], adata.obs["age"][mask])[0]
        rows[name] = {**adata.uns["ccd_cmd"]["coherence"].iloc[0][["iov", "cfd", "coherence"]], "age": correlation}
    return pd.DataFrame(rows).T.infer_objects()


def measure_noise():
    """Return the mean fraction called positive in 40 channels without positive cells."""
    rng, fractions = np.random.default_rng(13), {}
    for (name, draw), n_cells in itertools.product(NOISE.items(), [300, 5000]):
        normalized = normalize_copy(ad.AnnData(draw(rng, (n_cells, 40)).astype(np.float32)))
        fractions[name, n_cells] = np.mean(normalized.layers["markers_normalized"] > 0)
    return pd.Series(fractions).unstack()


def measure_simulation():
    adata = normalize_copy(cs.datasets.tissue(100_000, rng=7))
    accuracies = {"lineage": score_lineage(adata)}
    for threshold in (0.5, 0.25):
        cs.tl.mpi(adata, arrest_threshold=threshold)
        tumour = adata.obs[adata.obs["mpi"] != "excluded"].astype(str)
        accuracies[f"mpi, arrest_threshold={threshold}"] = np.mean(tumour["mpi"] == tumour["true_state"])
    return pd.Series(accuracies)


if __name__ == "__main__":
    warnings.filterwarnings("ignore", ".*(one population|panel has no marker|folds the cycle)")
    for name in sys.argv[1:] or [
        "gates",
        "lineage",
        "transfer",
        "coherence",
        "noise",
        "simulation",
        "cross_validation",
    ]:
        print(name, globals()[f"measure_{name}"]().round(3).to_string(), sep="\n", end="\n\n")
