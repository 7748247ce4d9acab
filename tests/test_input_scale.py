"""Every expression tool gives the result of the correctly converted input, or an error that names `input_scale`."""

import inspect
import warnings

import anndata as ad
import numpy as np
import pandas as pd
import pytest

import cytostate as cs
from cytostate._data.container import Container
from cytostate._data.matrix import find_matrix
from cytostate._errors import ValueScaleError
from helpers import to_dense
from transforms import IRREVERSIBLE, draw_pipelines

N_CELLS = 150


@pytest.fixture(scope="module")
def cells(_pbmc):
    """Real counts of three cell types, with the fits that some tools take as input."""
    adata = _pbmc[_pbmc.obs["cell_type"].isin(["CD14+ Monocyte", "CD19+ B", "CD56+ NK"])][:N_CELLS]
    obs = pd.DataFrame({"cell_type": adata.obs["cell_type"], "sample": (np.arange(N_CELLS) % 3).astype(str)})
    adata = ad.AnnData(to_dense(adata.X).astype(np.float64), obs=obs, var=adata.var[[]])
    with warnings.catch_warnings(action="ignore"):
        cs.tl.titan(adata, 3, key_added="fit")
        cs.tl.aanet(adata, 3, model="linear")
        cs.tl.xdec(adata, 3, key_added="mixture")
    return adata


def get_weights(tool, *args, **options):
    def run_tool(adata, fitted, input_scale):
        return tool(adata, *args, input_scale=input_scale, key_added="result", copy=True, **options).obsm["X_result"]

    return run_tool


def get_column(tool, column, *args, **options):
    def run_tool(adata, fitted, input_scale):
        result = tool(adata, *args, input_scale=input_scale, key_added="result", copy=True, **options)
        table = result.uns["result"]["table"]
        return table.sort_values([name for name in ("group", "component", "gene") if name in table])[column]

    return run_tool


def get_mapped_weights(tool, key):
    return lambda adata, fitted, scale: tool(adata, fitted, key, input_scale=scale, key_added="new", copy=True).obsm[
        "X_new"
    ]


def run_with_signature(adata, fitted, input_scale):
    return get_weights(cs.tl.overall_expression, {"signature": adata.var_names[:30]})(adata, fitted, input_scale)


def run_with_loadings(adata, fitted, input_scale):
    return get_weights(cs.tl.from_loadings, cs.get.loadings(fitted, "fit"))(adata, fitted, input_scale)


def run_with_target_gene(adata, fitted, input_scale):
    gene = adata.var_names[(adata.X > 0).sum(axis=0).argmax()]
    return get_column(cs.tl.coexpression, "rho", gene)(adata, fitted, input_scale)


def run_split_species(adata, fitted, input_scale):
    adata = ad.AnnData(adata.X)
    adata.var_names = [f"{'mm10_' if index % 2 else 'GRCh38'}_G{index}" for index in range(adata.n_vars)]
    return cs.pp.split_species(adata, min_fraction=0.51, input_scale=input_scale).obs.select_dtypes("number")


def run_ligand_receptors(adata, fitted, input_scale):
    adata = adata.copy()
    adata.obsm["spatial"] = np.random.default_rng(0).random((adata.n_obs, 2))
    genes = adata.var_names[np.argsort(-(adata.X > 0).sum(axis=0), kind="stable")[50:60]]
    pairs = pd.DataFrame({"ligand": genes[:5], "receptor": genes[5:]})
    cs.tl.rank_ligand_receptors(adata, "cell_type", pairs=pairs, input_scale=input_scale, key_added="result")
    return np.sort(adata.uns["result"]["table"]["effect"])


# The tools that work on linear values, and so invert logs.
LINEAR_TOOLS = {
    "aanet": get_weights(cs.tl.aanet, 3, model="linear"),
    "annotate": get_column(cs.tl.annotate, "depth_correlation", "fit"),
    "archetype_markers": get_column(cs.tl.archetype_markers, "score"),
    "clr": lambda adata, _, scale: cs.pp.clr(adata, input_scale=scale, copy=True).layers["clr"],
    "from_loadings": run_with_loadings,
    "gmdf": get_weights(cs.tl.gmdf, "sample", n_runs=2),
    "map_spots": get_mapped_weights(cs.tl.map_spots, "fit"),
    "meta_programs": get_weights(cs.tl.meta_programs, "sample", n_components=[3]),
    "project": get_mapped_weights(cs.tl.project, "fit"),
    "pseudobulk": lambda adata, _, scale: cs.pp.pseudobulk(adata, "cell_type", input_scale=scale).X,
    "split_species": run_split_species,
    "titan": get_weights(cs.tl.titan, 3),
    "xdec": get_weights(cs.tl.xdec, 3),
    "xdec_expression": get_column(cs.tl.xdec_expression, "mean", "mixture"),
}
# The tools that use log values unchanged.
LOG_TOOLS = {
    "coexpression": run_with_target_gene,
    "magic": lambda adata, _, scale: cs.pp.magic(adata, input_scale=scale, copy=True).layers["magic"],
    "markers": get_column(cs.tl.markers, "effect", "cell_type", sample_key="sample"),
    "overall_expression": run_with_signature,
    "rank_ligand_receptors": run_ligand_receptors,
}
# These are documented to work without a known scale: on the values unchanged or, for annotate, on detected genes.
SCALE_FREE_TOOLS = {"aanet", "annotate", "archetype_markers", "magic"}
# The calls that state explicitly that the values are to be used unchanged.
UNCONVERTED_RUNS = {
    "aanet": lambda adata: get_weights(cs.tl.aanet, 3, model="linear", use_rep="X")(adata, None, "auto"),
    "magic": lambda adata: LOG_TOOLS["magic"](adata, None, "log1p"),
}


def replace_matrix(cells, pipeline, values):
    adata = cells[:, pipeline.get_gene_mask(cells.X)].copy()
    adata.X = values
    return adata


def test_every_tool_with_input_scale_is_covered():
    functions = {name: getattr(module, name) for module in (cs.pp, cs.tl) for name in module.__all__}
    names = {name for name, function in functions.items() if "input_scale" in inspect.signature(function).parameters}
    assert names == {*LINEAR_TOOLS, *LOG_TOOLS}


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize("name", [*LINEAR_TOOLS, *LOG_TOOLS])
def test_tool_converts_input_correctly_or_names_input_scale(cells, name):
    run_tool, n_results = (LINEAR_TOOLS | LOG_TOOLS)[name], 0
    for pipeline in draw_pipelines(seed=sum(name.encode())):
        values = pipeline.transform_counts(cells.X)
        adata = replace_matrix(cells, pipeline, values)
        if pipeline.unit in IRREVERSIBLE:
            if name not in SCALE_FREE_TOOLS:
                with pytest.raises(ValueScaleError, match="input_scale"):
                    run_tool(adata, cells, "auto")
            elif name in UNCONVERTED_RUNS:
                np.testing.assert_allclose(run_tool(adata, cells, "auto"), UNCONVERTED_RUNS[name](adata), atol=1e-4)
            continue
        declared = run_tool(adata, cells, pipeline.log or pipeline.linear_scale)
        expected = declared
        if name in LINEAR_TOOLS and pipeline.log:
            expected = run_tool(
                replace_matrix(cells, pipeline, pipeline.invert_log(values)), cells, pipeline.linear_scale
            )
        try:
            is_used_unchanged = name in SCALE_FREE_TOOLS & {*LINEAR_TOOLS} and not find_matrix(
                Container(adata), "linear"
            )
            detected = declared if is_used_unchanged else run_tool(adata, cells, "auto")
            n_results += not is_used_unchanged
        except ValueScaleError as error:
            assert "input_scale" in str(error)  # noqa: PT017
            detected = declared
        for actual in (declared, detected):
            difference = np.linalg.norm(np.nan_to_num(to_dense(actual) - to_dense(expected)))
            assert difference <= 0.02 * np.linalg.norm(np.nan_to_num(to_dense(expected))), pipeline
    assert n_results >= 2
