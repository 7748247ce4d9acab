"""A small call of every function in pp, tl and get, with its input and its prerequisite calls."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cache

import numpy as np
import pandas as pd
import shapely
from anndata import AnnData

import cytostate as cs

GENES = ["RPL13" if i == 35 else f"GENE{i}" for i in range(40)]  # tl.annotate needs a symbol that it recognizes
SETS = {"first": GENES[:8], "second": GENES[8:16]}
TYPES = ["Type_1", "Type_2", "Type_3"]


def _add_clinical_columns(data, n_samples):
    """Add the clinical columns that every kind of input has. Labels sort in the order of their categories."""
    sample = np.arange(data.n_obs) * n_samples // data.n_obs
    data.obs["sample"] = pd.Categorical.from_codes(sample, [f"s{i:02}" for i in range(n_samples)])
    data.obs["group"] = pd.Categorical.from_codes(sample % 2, ["a", "b"])
    data.obs["months"] = np.random.default_rng(0).uniform(1, 50, n_samples)[sample]
    data.obs["died"] = sample % 5 > 0
    return data


@cache
def simulate_input(kind, seed=0):
    """Simulate counts of 3 mixed programs ("cells", "peaks", "bulk") or raw marker intensities ("tissue")."""
    rng = np.random.default_rng(seed)
    if kind == "tissue":
        data = cs.datasets.tissue(600, n_samples=2, rng=seed)
        data.X, data.obs = data.X.round(), data.obs.rename(columns={"true_lineage": "type"})
        return _add_clinical_columns(data, 2)
    programs = np.random.default_rng(0).gamma(2, 0.5, (3, 40)) + 8 * (np.arange(40) // 8 == np.arange(3)[:, None])
    n_obs, library_factor = (24, 100) if kind == "bulk" else (120, 1)
    weights = rng.dirichlet([0.4] * 3, n_obs)
    counts = rng.poisson(library_factor * rng.lognormal(0, 0.2, (n_obs, 1)) * weights @ programs)
    data = AnnData(counts.astype(np.float32), obsm={"spatial": 100 * weights[:, :2] + rng.random((n_obs, 2))})
    data.obs_names = [f"cell{seed}_{i}" for i in range(n_obs)]
    data.var_names = [f"chr1:{i}000-{i}500" for i in range(1, 41)] if kind == "peaks" else GENES
    data.obs["type"] = pd.Categorical.from_codes(weights.argmax(axis=1), TYPES)
    return _add_clinical_columns(data, 12)


@dataclass(frozen=True)
class Call:
    """A public function. `arguments(data)` returns its other (args, kwargs); `after` names the prerequisite calls."""

    function: str
    arguments: Callable
    kind: str = "cells"
    after: tuple[str, ...] = ()

    @property
    def target(self):
        module, name = self.function.split(".")
        return getattr(getattr(cs, module), name)

    def __call__(self, data, **options):
        args, kwargs = self.arguments(data)
        if self.function == "tl.compare":
            data = {"target": (data, "titan", *([options.pop("mod")] if "mod" in options else [])), **args[0]}
            args = ()
        return self.target(data, *args, **kwargs | options)


def prepare_input(name, seed=0):
    """Return the input of a call, with the results of its prerequisite calls."""
    data = simulate_input(CALLS[name].kind, seed).copy()
    for prerequisite in CALLS[name].after:
        CALLS[prerequisite](data)
    return data


@cache
def get_reference_result(name):
    """Return the result of a call on independent observations."""
    return CALLS[name](prepare_input(name, seed=1), copy=True)


def bind_arguments(*args, **kwargs):
    return lambda _: (args, kwargs)


def get_first_label(data, column):
    return min(data.obs[column].dropna(), default="a")


def _make_regions(data):
    return {get_first_label(data, "group"): [shapely.box(-1, -1, 102, 60)]}


def _make_projection_call(method):
    return Call("tl.project", lambda _: ((get_reference_result(method), method), {}), CALLS[method].kind)


_TITAN, _XDEC, _MARKERS = {"after": ("titan",)}, {"kind": "bulk", "after": ("xdec",)}, ("normalize_markers",)
_LOADINGS = pd.DataFrame({name: dict.fromkeys(genes, 1.0) for name, genes in SETS.items()})
_PAIRS = pd.DataFrame({"ligand": ["GENE0", "GENE8"], "receptor": ["GENE2_GENE3", "GENE10"]})
_GENE_INTERVALS = pd.DataFrame({"chrom": "1", "start": [2500, 30000], "end": [5000, 32000]}, index=["A", "B"])

CALLS = {
    "annotate_genes": Call("pp.annotate_genes", bind_arguments()),
    "clr": Call("pp.clr", bind_arguments()),
    "magic": Call("pp.magic", bind_arguments(n_pcs=5)),
    "pseudobulk": Call("pp.pseudobulk", bind_arguments(["sample", "group"])),
    "segmentation_qc": Call("pp.segmentation_qc", bind_arguments(min_solidity=0.85), "tissue"),
    "normalize_markers": Call("pp.normalize_markers", bind_arguments(), "tissue", ("segmentation_qc",)),
    "aanet": Call("tl.aanet", bind_arguments(n_archetypes=3, n_pcs=5)),
    "aanet_of_magic": Call("tl.aanet", bind_arguments(n_archetypes=3, n_pcs=5), after=("magic",)),
    "aanet_of_embedding": Call("tl.aanet", bind_arguments(3, use_rep="spatial")),
    "archetype_markers": Call("tl.archetype_markers", bind_arguments(n_cells=15), after=("aanet",)),
    "simplex_test": Call("tl.simplex_test", bind_arguments(n_permutations=3), after=("aanet",)),
    "dremi": Call(
        "tl.dremi",
        bind_arguments("GENE0", ["GENE1", "GENE9"], n_permutations=3, n_bins=5, layer="magic"),
        after=("magic",),
    ),
    "map_spots": Call("tl.map_spots", lambda _: ((simulate_input("cells", 1), "type"), {}), "bulk"),
    "xdec": Call(
        "tl.xdec",
        lambda _: (
            (),
            {"reference": simulate_input("cells", 1), "reference_key": "type", "n_starts": 1, "n_bootstrap": 2},
        ),
        "bulk",
    ),
    "xdec_reference_free": Call("tl.xdec", bind_arguments(n_components=3, n_starts=1, n_bootstrap=0), "bulk"),
    "xdec_expression": Call("tl.xdec_expression", bind_arguments(), **_XDEC),
    "simplex_map": Call("tl.simplex_map", bind_arguments("xdec", TYPES), **_XDEC),
    "closest_models": Call(
        "tl.closest_models",
        lambda data: ((getattr(data, "mod", {"target": data})["target"],), {}),
        "bulk",
        ("xdec", "simplex_map"),
    ),
    "titan": Call("tl.titan", bind_arguments(n_topics=3, n_passes=4)),
    "titan_of_clr": Call("tl.titan", bind_arguments(n_topics=3, n_passes=4, layer="clr"), after=("clr",)),
    "titan_of_peaks": Call("tl.titan", bind_arguments(n_topics=3, n_passes=4, transform="binary"), "peaks"),
    "top_peaks": Call("get.top_peaks", bind_arguments("titan", 5), "peaks", ("titan_of_peaks",)),
    "nearest_genes": Call("tl.nearest_genes", bind_arguments(_GENE_INTERVALS), "peaks"),
    "bin_cells": Call("tl.bin_cells", bind_arguments("titan", ["Topic_1", "Topic_2"]), **_TITAN),
    "delta_control": Call(
        "tl.delta_control", lambda data: (("titan", "group"), {"control": get_first_label(data, "group")}), **_TITAN
    ),
    "gmdf": Call("tl.gmdf", bind_arguments("group", n_shared=2, n_specific=1, n_runs=2)),
    "overall_expression": Call("tl.overall_expression", bind_arguments(SETS, n_bins=2, dataset_key="group")),
    "decouple": Call("tl.decouple", bind_arguments("first", "second"), after=("overall_expression",)),
    "markers": Call("tl.markers", bind_arguments("type", sample_key="sample")),
    "coexpression": Call("tl.coexpression", bind_arguments("GENE0", dataset_key="group")),
    "meta_programs": Call("tl.meta_programs", bind_arguments("group", n_components=3, min_cells=20, n_passes=4)),
    "from_loadings": Call("tl.from_loadings", bind_arguments(_LOADINGS)),
    "lineage": Call("tl.lineage", bind_arguments(), "tissue", _MARKERS),
    "mpi": Call("tl.mpi", bind_arguments(), "tissue", (*_MARKERS, "lineage")),
    "ccd_cmd": Call("tl.ccd_cmd", bind_arguments(groupby="sample", min_cells=30), "tissue", (*_MARKERS, "mpi")),
    "smooth_labels": Call("tl.smooth_labels", bind_arguments("type", n_neighbors=5, sample_key="group")),
    "distance_to": Call(
        "tl.distance_to",
        lambda data: (("type", get_first_label(data, "type")), {"sample_key": "group", "key_added": "near"}),
    ),
    "ripley": Call("tl.ripley", bind_arguments("type", n_radii=4, n_permutations=2, sample_key="group")),
    "spatial_correlation": Call(
        "tl.spatial_correlation", bind_arguments("titan", n_neighbors=5, sample_key="group"), **_TITAN
    ),
    "score_colocalization": Call(
        "tl.score_colocalization", bind_arguments("titan", "type", sample_key="group"), **_TITAN
    ),
    "rank_ligand_receptors": Call(
        "tl.rank_ligand_receptors", bind_arguments("titan", pairs=_PAIRS, sample_key="group"), **_TITAN
    ),
    "assign_regions": Call("tl.assign_regions", lambda data: ((_make_regions(data),), {"sample_key": "group"})),
    "annotate": Call("tl.annotate", bind_arguments("titan", sample_key="sample", n_genes=5), **_TITAN),
    "assign": Call("tl.assign", bind_arguments("titan"), **_TITAN),
    "to_obs": Call("tl.to_obs", bind_arguments("titan"), **_TITAN),
    "rename": Call("tl.rename", bind_arguments("titan", {"Topic_1": "T/NK"}), after=("titan", "assign")),
    "merge_components": Call("tl.merge_components", bind_arguments("titan", {"T/NK": [0, 1]}), **_TITAN),
    "enrich": Call("tl.enrich", bind_arguments("titan", SETS, n_genes=8), **_TITAN),
    "stability": Call("tl.stability", bind_arguments("titan", n_runs=2), **_TITAN),
    "compare": Call(
        "tl.compare", lambda _: (({"other": (get_reference_result("titan"), "titan")},), {"n_genes": 8}), **_TITAN
    ),
    "associate": Call("tl.associate", bind_arguments("titan", ["group", "months"], sample_key="sample"), **_TITAN),
    "survival": Call(
        "tl.survival", bind_arguments("Topic_1", time="months", event="died", sample_key="sample"), **_TITAN
    ),
    "response": Call(
        "tl.response",
        lambda data: (
            ("Topic_1", "group"),
            {"positive": get_first_label(data, "group"), "sample_key": "sample", "cv": 2},
        ),
        **_TITAN,
    ),
    "weights": Call("get.weights", bind_arguments("titan"), **_TITAN),
    "loadings": Call("get.loadings", bind_arguments("titan"), **_TITAN),
    "top_genes": Call("get.top_genes", bind_arguments("titan", 5), **_TITAN),
    "as_anndata": Call("get.as_anndata", bind_arguments("titan"), **_TITAN),
    "by_sample": Call("get.by_sample", bind_arguments(["titan", "GENE0"], "sample"), **_TITAN),
}
CALLS |= {f"project_{method}": _make_projection_call(method) for method in ("aanet", "xdec", "titan", "gmdf")}
