"""Simulated inputs of any size, and a call of every function in pp, tl, get and pl on one of them."""

import io
import os
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache

import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
import shapely

import cytostate as cs

plt.switch_backend("agg")

N_GENES = 400
GENES = [f"gene_{i}" for i in range(N_GENES)]
SETS = {f"set_{i}": GENES[i::10] for i in range(10)}
PAIRS = pd.DataFrame({"ligand": GENES[:200], "receptor": GENES[200:]})
CELL_TYPES = ["Type_1", "Type_2", "Type_3"]
GENE_INTERVALS = pd.DataFrame(
    {"chrom": "1", "start": np.arange(100) * 4000, "end": np.arange(100) * 4000 + 900}, GENES[:100]
)


def simulate_cells(n_cells):
    """Simulate counts of 20 tumours, with about 250 non-zeros a cell."""
    data = cs.datasets.tumours(20, n_cells // 20, n_genes=N_GENES, patient_effect=0.3, rng=61)
    rng = np.random.default_rng(61)
    activity = data.obsm.pop("true_activity").to_numpy()[:, :3]
    data.obs["type"] = pd.Categorical.from_codes(activity.argmax(axis=1), CELL_TYPES)
    data.obsm["X_umap"] = activity @ rng.standard_normal((3, 2)) + 0.1 * rng.standard_normal((data.n_obs, 2))
    return data


def simulate_peaks(n_cells):
    data = simulate_cells(n_cells)
    data.var_names = [f"chr1:{1000 * i}-{1000 * i + 500}" for i in range(N_GENES)]
    return data


def simulate_ensembl_cells(n_cells):
    """Simulate cells with Ensembl ids. The gene tables come from the reference data, if they are available."""
    if reference := os.environ.get("CYTOSTATE_REFERENCE_DATA"):
        os.environ["CYTOSTATE_DATA_DIR"] = os.path.join(reference, "resources")
    data = simulate_cells(n_cells)
    data.var_names = [f"ENSG{100_000 + i:011d}" for i in range(N_GENES)]
    return data


def simulate_spots(n_cells):
    data = simulate_cells(n_cells)
    data.obsm["spatial"] = data.obsm["X_umap"]
    return data


def simulate_xenograft(n_cells):
    data = simulate_spots(n_cells)
    data.var["genome"] = np.resize(["GRCh38", "mm10"], N_GENES)
    return data


def simulate_bulk(n_cells):
    """Simulate one bulk sample per 100 cells."""
    return simulate_mixtures(n_cells // 100)[0].copy()


def simulate_tissue(n_cells):
    return cs.datasets.tissue(n_cells, rng=61)


@cache
def simulate_mixtures(n_samples):
    return cs.datasets.bulk_mixtures(n_samples=n_samples, n_types=3, rng=61)


@cache
def get_reference_cells():
    return cs.tl.titan(simulate_cells(3000), 6, copy=True)


def get_target_modality(data):
    """Return the AnnData itself, or the modality of a MuData that the calls work on."""
    return data.mod["target"] if hasattr(data, "mod") else data


def measure_saved_size(plot_result, suffix="png", dpi=100):
    """Save a plot's figure in memory and return the file size in MB."""
    file = io.BytesIO()
    plot_result.figure.savefig(file, format=suffix, dpi=dpi)
    plt.close("all")
    return file.tell() / 1e6


@dataclass(frozen=True)
class Step:
    """A call, the function that makes its input, and the step that must come before it."""

    source: Callable
    after: str | None
    run: Callable  # of the data, and of `mod` for a MuData


STEPS = {}


def register_step(name, source, after, /, *arguments, **options):
    module, function = name.split(".")

    def run_call(data, **mod):
        return getattr(getattr(cs, module), function)(data, *arguments, **options, **mod)

    STEPS[name] = Step(source, after, run_call)


def run_prerequisites(name, data, completed, **mod):
    """Run the steps that `name` needs, except those in `completed`."""
    if (prerequisite := STEPS[name].after) is not None and prerequisite not in completed:
        run_prerequisites(prerequisite, data, completed, **mod)
        STEPS[prerequisite].run(data, **mod)
        completed.add(prerequisite)


def prepare_input(name, n_cells):
    """Return the input of a step, with the results of its prerequisites."""
    run_prerequisites(name, data := STEPS[name].source(n_cells), set())
    return data


def compare_topics(data, **mod):
    return cs.tl.compare({"new": (data, "titan", *mod.values()), "reference": (get_reference_cells(), "titan")})


def deconvolve_bulk(data, **mod):
    cs.tl.xdec(data, reference=simulate_mixtures(get_target_modality(data).n_obs)[1], reference_key="cell_type", **mod)


def find_closest_models(data, **mod):
    return cs.tl.closest_models(data, get_target_modality(data)[:30].to_memory(copy=True), **mod)


register_step("pp.annotate_genes", simulate_ensembl_cells, None)
register_step("pp.clr", simulate_cells, None)
register_step("pp.magic", simulate_cells, None, n_pcs=30, expression=False)
register_step("pp.pseudobulk", simulate_cells, None, "tumour")
register_step("tl.aanet", simulate_cells, None, 4, mask_var=np.ones(N_GENES, dtype=bool))
register_step("tl.archetype_markers", simulate_cells, "tl.aanet", sample_key="group")
register_step("tl.simplex_test", simulate_cells, "tl.aanet")
register_step("tl.dremi", simulate_cells, "tl.aanet", "Archetype_1", ["Archetype_2", "Archetype_3"], n_permutations=19)
STEPS["tl.map_spots"] = Step(
    simulate_cells, None, lambda data, **mod: cs.tl.map_spots(data, get_reference_cells(), "type", **mod)
)
register_step("tl.titan", simulate_cells, None, 6)
STEPS["topics with batches"] = Step(
    simulate_cells, None, lambda data, **mod: cs.tl.titan(data, 6, batch_key="tumour", key_added="batches", **mod)
)
register_step("tl.bin_cells", simulate_cells, "tl.titan", "titan", ["Topic_1", "Topic_2"])
register_step("tl.delta_control", simulate_cells, "tl.titan", "titan", "group", control="A")
register_step("tl.gmdf", simulate_cells, None, "group", n_shared=3, n_specific=2)
register_step("tl.overall_expression", simulate_cells, None, SETS, n_bins=10)
register_step("tl.decouple", simulate_cells, "tl.overall_expression", "set_0", "set_1")
register_step("tl.markers", simulate_cells, None, "type", sample_key="tumour")
register_step("tl.coexpression", simulate_cells, None, "gene_0", dataset_key="group")
STEPS["tl.project"] = Step(
    simulate_cells,
    None,
    lambda data, **mod: cs.tl.project(data, get_reference_cells(), "titan", key_added="reference", **mod),
)
register_step(
    "tl.from_loadings",
    simulate_cells,
    None,
    pd.DataFrame({name: dict.fromkeys(genes, 1.0) for name, genes in SETS.items()}),
)
register_step("tl.enrich", simulate_cells, "tl.titan", "titan", SETS)
register_step("tl.annotate", simulate_cells, "tl.titan", "titan", sample_key="tumour")
register_step("tl.assign", simulate_cells, "tl.titan", "titan")
register_step("tl.to_obs", simulate_cells, "tl.from_loadings", "from_loadings", key_added="usage")
register_step("tl.rename", simulate_cells, "tl.titan", "titan", {5: "Renamed"})
register_step("tl.merge_components", simulate_cells, "tl.titan", "titan", {"Merged": [0, 1]})
STEPS["tl.compare"] = Step(simulate_cells, "tl.titan", compare_topics)
register_step("tl.stability", simulate_cells, "tl.titan", "titan", n_runs=2)
register_step("tl.meta_programs", simulate_cells, None, "tumour", n_components=6)
register_step("tl.associate", simulate_cells, "tl.titan", "titan", "group", sample_key="tumour")
register_step("tl.survival", simulate_cells, "tl.titan", "titan", time="months", event="died", sample_key="tumour")
register_step("tl.response", simulate_cells, "tl.titan", "titan", "group", positive="B", sample_key="tumour")
for getter in ("weights", "loadings", "top_genes", "as_anndata"):
    register_step(f"get.{getter}", simulate_cells, "tl.titan", "titan")
register_step("get.by_sample", simulate_cells, "tl.titan", ["titan", "type"], "tumour")

STEPS["topics of peaks"] = Step(
    simulate_peaks, None, lambda data, **mod: cs.tl.titan(data, 6, transform="binary", **mod)
)
register_step("get.top_peaks", simulate_peaks, "topics of peaks", "titan", 50)
register_step("tl.nearest_genes", simulate_peaks, None, GENE_INTERVALS)

STEPS["tl.xdec"] = Step(simulate_bulk, None, deconvolve_bulk)
register_step("tl.xdec_expression", simulate_bulk, "tl.xdec")
STEPS["expression per sample"] = Step(
    simulate_bulk, "tl.xdec", lambda data, **mod: cs.tl.xdec_expression(data, per_sample=True, **mod)
)
register_step("tl.simplex_map", simulate_bulk, "tl.xdec", "xdec", CELL_TYPES)
STEPS["tl.closest_models"] = Step(simulate_bulk, "tl.simplex_map", find_closest_models)

register_step("pp.segmentation_qc", simulate_tissue, None, min_solidity=0.85)
register_step("pp.normalize_markers", simulate_tissue, "pp.segmentation_qc")
register_step("tl.lineage", simulate_tissue, "pp.normalize_markers")
register_step("tl.mpi", simulate_tissue, "pp.normalize_markers")
register_step("tl.ccd_cmd", simulate_tissue, "tl.mpi", groupby="sample", min_cells=30)
register_step("tl.smooth_labels", simulate_tissue, "tl.mpi", "mpi")
register_step("tl.distance_to", simulate_tissue, "tl.mpi", "mpi", "proliferative")
register_step("tl.spatial_correlation", simulate_tissue, "tl.mpi", "mpi")
register_step("tl.score_colocalization", simulate_tissue, "tl.mpi", "mpi", "true_lineage", n_neighbors=10)
register_step("tl.assign_regions", simulate_tissue, None, {"sample_1": [shapely.Point(200, 200).buffer(200)]})
register_step("pp.split_species", simulate_xenograft, None)
register_step("tl.rank_ligand_receptors", simulate_spots, None, "type", pairs=PAIRS, sample_key="group")
register_step("pl.ligand_receptors", simulate_spots, "tl.rank_ligand_receptors", "type")
register_step("pl.colocalization", simulate_tissue, "tl.score_colocalization")
register_step("pl.cycle_density", simulate_tissue, "tl.ccd_cmd", "true_lineage")
for plot in ("correlation_heatmap", "decay_lengths"):
    register_step(f"pl.{plot}", simulate_tissue, "tl.spatial_correlation", "mpi")
register_step("tl.ripley", simulate_tissue, "tl.mpi", "mpi", max_distance=100)

STEPS["several topic counts"] = Step(
    simulate_cells, None, lambda data, **mod: cs.tl.titan(data, [3, 4, 5], n_passes=3, key_added="chosen", **mod)
)
register_step("pl.selection", simulate_cells, "several topic counts", "chosen")
STEPS["pl.comparison"] = Step(
    simulate_cells, "tl.titan", lambda data, **mod: cs.pl.comparison(compare_topics(data, **mod))
)
for plot in ("embedding", "top_genes"):
    register_step(f"pl.{plot}", simulate_cells, "tl.titan", "titan")
for plot in ("overview", "heatmap", "distribution", "composition"):
    register_step(f"pl.{plot}", simulate_cells, "tl.titan", "titan", "type")
register_step("pl.scatter", simulate_cells, "tl.titan", "titan:Topic_1", "titan:Topic_2", color="type")
register_step("pl.trend", simulate_cells, "tl.titan", "titan:Topic_1", GENES[:3])
register_step("pl.enrichment", simulate_cells, "tl.enrich", "titan", max_fdr=1)
STEPS["gsea"] = Step(
    simulate_cells,
    "tl.titan",
    lambda data, **mod: cs.tl.enrich(data, "titan", SETS, method="gsea", key_added="gsea", **mod),
)
register_step("pl.running_sum", simulate_cells, "gsea", "gsea")
register_step("pl.volcano", simulate_cells, "tl.markers")
register_step("pl.stability", simulate_cells, "tl.stability", "titan")
register_step("pl.archetypes", simulate_cells, "tl.aanet")
register_step("pl.simplex", simulate_cells, "tl.aanet", "aanet", color="type")
register_step("pl.drevi", simulate_cells, "tl.dremi")
register_step("pl.flow", simulate_cells, None, "type", "group")
register_step("pl.presence", simulate_cells, "tl.gmdf")
register_step("pl.member_programs", simulate_cells, "tl.meta_programs")
register_step("pl.decoupling", simulate_cells, "tl.decouple")
register_step("pl.effects", simulate_cells, "tl.associate")
register_step("pl.survival", simulate_cells, "tl.survival")
register_step("pl.roc", simulate_cells, "tl.response")
register_step("pl.xdec_expression", simulate_bulk, "tl.xdec_expression", "xdec", ["gene_1", "gene_2", "gene_3"])
register_step("pl.gates", simulate_tissue, "pp.normalize_markers", ["Ki67", "PCNA", "p21"])
register_step("pl.marker_combinations", simulate_tissue, "tl.mpi")
register_step("pl.mpi", simulate_tissue, "tl.mpi")
register_step("pl.spatial", simulate_tissue, "tl.mpi", "mpi")
register_step("pl.spatial_correlation", simulate_tissue, "tl.spatial_correlation", "mpi")
register_step("pl.ripley", simulate_tissue, "tl.ripley", "mpi")
for plot in ("cycle_ring", "cycle_markers", "coherence"):
    register_step(f"pl.{plot}", simulate_tissue, "tl.ccd_cmd")
