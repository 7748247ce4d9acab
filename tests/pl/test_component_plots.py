import io
from itertools import pairwise

import anndata as ad
import matplotlib.pyplot as plt
import mudata
import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose

import cytostate as cs
from drawn import (
    assert_legible,
    get_bar_heights,
    get_heatmap_values,
    get_label_texts,
    get_legend_colors,
    get_scatter_points,
    get_titles,
    sort_points,
)
from helpers import assert_same, round_trip, to_dense

SPECIAL_NAMES = [
    "_cost in $x^$ of a component with a very long name",
    "a$b_c$",
    "HALLMARK_EPITHELIAL_MESENCHYMAL_TRANSITION",
]


@pytest.fixture(scope="module")
def cells(tmp_path_factory):
    """Topics of all but the first 20 cells, read back from disk."""
    adata = cs.datasets.pbmc()
    adata.obsm["X_umap"] = np.random.default_rng(0).standard_normal((adata.n_obs, 2))
    cs.tl.titan(adata, [3, 4, 5, 6], mask_obs=np.arange(adata.n_obs) >= 20)
    cs.tl.enrich(adata, "titan", {name: list(top[:12]) for name, top in cs.get.top_genes(adata, "titan").items()})
    return round_trip(adata, tmp_path_factory.mktemp("cells"))


@pytest.fixture(scope="module")
def bulk(tmp_path_factory):
    """Three cell types with special characters in their names, read back from disk."""
    adata, reference = cs.datasets.bulk_mixtures(n_types=3, n_samples=60)
    cs.tl.xdec(adata, reference=reference, reference_key="cell_type")
    cs.tl.rename(adata, "xdec", SPECIAL_NAMES)
    adata.obs["arm"] = pd.Categorical(np.tile(["_low $^$", "mid", "high"], 20), ["unused", "_low $^$", "mid", "high"])
    adata.obsm["X_pca"] = adata.obsm["spatial"] = np.random.default_rng(0).random((60, 2))
    return round_trip(adata, tmp_path_factory.mktemp("bulk"))


def test_embedding_draws_all_weights_with_excluded_cells_first(cells):
    figure, weights = cs.pl.embedding(cells, "titan"), cs.get.weights(cells, "titan")
    assert get_titles(figure) == list(weights)
    for ax, name in zip(figure.axes, weights, strict=True):
        assert_allclose(get_scatter_points(ax), sort_points(cells.obsm["X_umap"], weights[name]))
        assert ax.collections[0].get_array().mask[:20].all()


def test_embedding_colors_by_gene_within_mask(cells):
    mask = np.arange(cells.n_obs) % 2 == 0
    ax = cs.pl.embedding(cells, "NKG7", mask_obs=mask)
    assert_allclose(get_scatter_points(ax), sort_points(cells.obsm["X_umap"][mask], to_dense(cells[mask, "NKG7"].X)))


def test_plots_use_scanpy_category_colors(bulk):
    adata = bulk.copy()
    adata.uns["arm_colors"] = np.array(["#000000", "#110000", "#220000", "#330000"], dtype=object)
    expected = {"_low $^$": "#110000", "mid": "#220000", "high": "#330000"}
    assert get_legend_colors(cs.pl.composition(adata, "arm")) == expected
    ax = cs.pl.embedding(adata, "arm")
    assert get_legend_colors(ax) == expected
    assert_allclose(ax.collections[0].to_rgba(get_scatter_points(ax)[:, 2])[:, 0] * 15, get_scatter_points(ax)[:, 2])


def test_plots_use_same_color_per_component(cells):
    colors = get_legend_colors(cs.pl.composition(cells, "titan", mask_obs=cells.obs["cell_type"] == "CD19+ B"))
    name = next(iter(colors))
    bar = cs.pl.top_genes(cells, "titan", components=name).patches[0]
    assert plt.matplotlib.colors.to_hex(bar.get_facecolor()) == colors[name]


def test_spatial_panels_use_common_color_scale(bulk):
    figure, weights = cs.pl.spatial(bulk, "xdec", 1, sample_key="arm"), bulk.obsm["X_xdec"][:, 1]
    assert get_titles(figure) == ["_low $^$", "mid", "high"]
    for i, ax in enumerate(figure.axes):
        assert_allclose(get_scatter_points(ax), sort_points(bulk.obsm["spatial"][i::3], weights[i::3]))
        assert ax.yaxis_inverted()
        assert_allclose(ax.collections[0].get_clim(), [weights.min(), weights.max()])


def test_spatial_image_extent_matches_coordinates(bulk):
    adata = bulk.copy()
    adata.uns["spatial"] = {
        "a": {"images": {"hires": np.ones((20, 30, 3))}, "scalefactors": {"tissue_hires_scalef": 2}}
    }
    ax = cs.pl.spatial(adata, "arm")
    assert list(ax.images[0].get_extent()) == [0, 15, 10, 0]
    assert ax.get_xlim()[1] < 2


def test_heatmap_shows_group_means(cells):
    means = cs.get.weights(cells, "titan").groupby(cells.obs["cell_type"], observed=True).mean()
    ax = cs.pl.heatmap(cells, "titan", "cell_type")
    assert_allclose(get_heatmap_values(ax), means.T, atol=1e-5)
    assert (get_label_texts(ax.get_xticklabels()), get_label_texts(ax.get_yticklabels())) == (
        list(means.index),
        list(means),
    )
    ax = cs.pl.heatmap(cells, "titan", "cell_type", swap_axes=True)
    assert_allclose(get_heatmap_values(ax), means, atol=1e-5)
    assert get_label_texts(ax.get_xticklabels()) == list(means)


def test_heatmap_per_observation_labels_observations_or_groups(bulk):
    ax = cs.pl.heatmap(bulk[:10], "xdec")
    assert_allclose(get_heatmap_values(ax).T, bulk[get_label_texts(ax.get_xticklabels())].obsm["X_xdec"])
    plotted = get_heatmap_values(cs.pl.heatmap(bulk, "xdec", "arm", average=False)).T
    assert_allclose(sort_points(plotted[20:40]), sort_points(bulk.obsm["X_xdec"][1::3]))


def test_top_genes_matches_get_top_genes(cells):
    figure, top = cs.pl.top_genes(cells, "titan", 4), cs.get.top_genes(cells, "titan", 4)
    scores = cs.get.loadings(cells, "titan", scores=True)
    for ax, name in zip(figure.axes, top, strict=True):
        assert get_label_texts(ax.get_yticklabels()) == list(top[name])
        assert_allclose([bar.get_width() for bar in ax.patches], scores.loc[top[name], name])


@pytest.mark.parametrize("kind", ["ridge", "violin"])
def test_distribution_spans_group_range_and_marks_median(bulk, kind):
    ax, axis = cs.pl.distribution(bulk, "xdec", "arm", components=0, kind=kind), int(kind == "violin")
    for i, body in enumerate(ax.collections):
        values, outline = bulk.obsm["X_xdec"][i::3, 0], body.get_paths()[0].vertices[:, axis]
        assert_allclose([outline.min(), outline.max()], [values.min(), values.max()], atol=1e-6)
        assert ax.lines[(1 + axis) * i + axis].get_data()[axis][0] == pytest.approx(np.median(values))
    assert len(ax.collections) == 3


def test_composition_averages_proportions_and_counts_dominant_scores(bulk, cells):
    means = cs.get.weights(bulk, "xdec").groupby(bulk.obs["arm"], observed=True).mean()
    assert_allclose(get_bar_heights(cs.pl.composition(bulk, "xdec", "arm")), means, atol=1e-6)
    assert_allclose(get_bar_heights(cs.pl.composition(bulk, "xdec")), bulk.obsm["X_xdec"], atol=1e-6)
    fitted = cells[20:]
    fractions = pd.crosstab(fitted.obs["cell_type"], fitted.obsm["X_titan"].argmax(axis=1), normalize="index")
    assert_allclose(get_bar_heights(cs.pl.composition(cells, "titan", "cell_type")), fractions, atol=1e-9)


def test_composition_uses_assign_threshold(cells):
    data = cs.tl.assign(cells, "titan", threshold=1.2, copy=True)
    fractions = data.obs["titan"][20:].value_counts(normalize=True, sort=False)
    assert fractions["uncommitted"] > 0
    assert_allclose(get_bar_heights(cs.pl.composition(data, "titan"))[0], fractions[fractions > 0])


def test_scatter_and_trend_match_input_values(bulk):
    weights = bulk.obsm["X_xdec"]
    assert_allclose(
        get_scatter_points(cs.pl.scatter(bulk, *SPECIAL_NAMES[:2], color=SPECIAL_NAMES[2])), sort_points(weights)
    )
    adata = bulk.copy()
    adata.obs["line"] = 1 + 2 * weights[:, 0].astype(float)
    x, y = cs.pl.trend(adata, SPECIAL_NAMES[0], "line").lines[0].get_data()
    assert 3 <= len(x) <= 6
    assert_allclose(y, 1 + 2 * x)


def test_enrichment_dots_encode_fdr_and_overlap(cells):
    ax = cs.pl.enrichment(cells, "titan")
    hits = cells.uns["titan_enrich"]["table"].query("fdr <= 0.05").set_index(["component", "gene_set"])
    columns, rows, dots = (
        get_label_texts(ax.get_xticklabels()),
        get_label_texts(ax.get_yticklabels()),
        ax.collections[0],
    )
    plotted = hits.loc[[(columns[int(x)], rows[int(y)]) for x, y in dots.get_offsets()]]
    assert len(plotted) == len(hits)
    assert_allclose(dots.get_array(), -np.log10(plotted["fdr"]))
    assert_allclose(dots.get_sizes() / dots.get_sizes().max(), plotted["overlap"] / plotted["overlap"].max())


def test_selection_marks_selected_k(cells):
    table, ax = cells.uns["titan"]["selection"], cs.pl.selection(cells, "titan")
    assert_allclose(ax.lines[0].get_xydata(), table[["k", "held_out_perplexity"]])
    assert list(ax.lines[1].get_xdata()) == [len(cells.uns["titan"]["names"])]


def test_simplex_coordinates_are_barycentric(bulk):
    new = ad.AnnData(bulk.X[:7], var=bulk.var[[]])
    cs.tl.project(new, bulk, "xdec")
    ax = cs.pl.simplex(bulk, "xdec", [2, 0, 1], projected=new)
    vertices = {get_label_texts([text])[0]: text.xy for text in ax.texts if hasattr(text, "xy")}
    frame = np.array([vertices[name] for name in SPECIAL_NAMES])
    assert_allclose(get_scatter_points(ax, 0)[:, :2], sort_points(bulk.obsm["X_xdec"] @ frame), atol=1e-5)
    assert_allclose(get_scatter_points(ax, 1)[:, :2], sort_points(new.obsm["X_xdec"] @ frame), atol=1e-5)
    assert cs.pl.simplex(bulk, "xdec", density=True).collections[0].get_array().sum() == 60
    new.uns["xdec"]["fit_id"] = new.obs["xdec_fit_id"] = "another"
    with pytest.raises(ValueError, match="another fit"):
        cs.pl.simplex(bulk, "xdec", projected=new)


def test_simplex_of_simplex_map_omits_masked_samples(bulk):
    mapped = cs.tl.simplex_map(bulk, "xdec", SPECIAL_NAMES, mask_obs=np.arange(60) < 9, copy=True)
    assert len(get_scatter_points(cs.pl.simplex(mapped, "xdec_simplex_map"))) == 9


def test_comparison_orders_matches_on_diagonal(cells):
    other = cs.tl.titan(cells, len(cells.uns["titan"]["names"]), rng=1, copy=True)
    result = cs.tl.compare({"a": (cells, "titan"), "b": (other, "titan")})
    ax = cs.pl.comparison(result)
    expected = result.similarity.loc["a", "b"].loc[
        get_label_texts(ax.get_yticklabels()), get_label_texts(ax.get_xticklabels())
    ]
    assert_allclose(get_heatmap_values(ax), expected)
    assert (np.diff(expected.to_numpy().argmax(axis=0)) >= 0).all()
    for x, y in ax.collections[1].get_offsets().astype(int):
        assert expected.iloc[y, x] == expected.iloc[y].max() == expected.iloc[:, x].max()
    assert get_heatmap_values(cs.pl.comparison(result, ["a", "b"])).shape == result.similarity.shape


def test_stability_draws_every_run(bulk):
    adata = ad.AnnData(bulk.X, var=bulk.var[[]])
    cs.tl.xdec(adata, 3, n_starts=1)
    cs.tl.stability(adata, "xdec", n_runs=2)
    ax = cs.pl.stability(adata, "xdec")
    assert_allclose(ax.lines[0].get_xdata(), adata.uns["xdec_stability"]["runs"]["weights_correlation"])


def test_overview_lists_top_genes_and_gene_sets(cells):
    figure = cs.pl.overview(cells, "titan", "cell_type", n_genes=3)
    for ax, (name, top) in zip(figure.axes, cs.get.top_genes(cells, "titan", 3).items(), strict=False):
        facts, genes = get_label_texts(ax.texts)
        assert (ax.get_title(), genes) == (name, ", ".join(top))
        fraction = (cs.get.weights(cells[20:], "titan").idxmax(axis=1) == name).mean()
        assert facts.startswith(f"Dominant in {fraction:.1%}")
        assert " ".join(facts.split()).endswith("12/50 top genes in this set")
    assert_legible(figure)


def test_overview_shows_flags_of_single_sample_component(cells):
    adata = cells.copy()
    labels = cs.get.weights(adata, "titan").fillna(0).idxmax(axis=1)
    adata.obs["patient"] = np.where(labels == "Topic_1", "P1", np.resize(["P2", "P3", "P4"], adata.n_obs))
    cs.tl.annotate(adata, "titan", sample_key="patient")
    captions = [
        " ".join(get_label_texts(ax.texts)).replace("\n", " ") for ax in cs.pl.overview(adata, "titan").axes[:3]
    ]
    assert ["mostly P1" in caption for caption in captions] == [True, False, False]


def test_overview_of_deconvolution_shows_composition_and_residuals(bulk):
    bulk = bulk.copy()
    del bulk.obsm["spatial"]
    bars, fit = cs.pl.overview(bulk, "xdec").axes[:2]
    weights = bulk.obsm["X_xdec"]
    order = np.lexsort((-weights.max(axis=1), weights.argmax(axis=1)))
    assert_allclose(get_bar_heights(bars), weights[order], atol=1e-6)
    assert_allclose(fit.lines[0].get_ydata(), bulk.obs["xdec_error"].iloc[order])


@pytest.mark.parametrize(
    ("name", "arguments"),
    [
        ("embedding", ["xdec"]),
        ("embedding", [["arm", SPECIAL_NAMES[0]]]),
        ("spatial", ["arm"]),
        ("heatmap", ["xdec", "arm"]),
        ("top_genes", ["xdec"]),
        ("distribution", ["xdec", "arm"]),
        ("composition", ["xdec", "arm"]),
        ("scatter", SPECIAL_NAMES[:2]),
        ("trend", SPECIAL_NAMES[:2]),
        ("simplex", ["xdec"]),
        ("flow", ["arm", "arm"]),
        ("overview", ["xdec", "arm"]),
    ],
)
def test_plots_with_special_characters_are_legible_and_do_not_mutate(bulk, name, arguments):
    before, style = bulk.copy(), dict(plt.rcParams)
    assert_legible(getattr(cs.pl, name)(bulk, *arguments))
    assert_same(bulk, before)
    assert dict(plt.rcParams) == style


def test_plots_with_fifty_components_in_large_font_are_legible(pbmc):
    cs.tl.titan(pbmc, 50, n_passes=2)
    with plt.rc_context({"font.size": 14}):
        assert_legible(cs.pl.heatmap(pbmc, "titan", "cell_type", average=False))
        assert_legible(ax := cs.pl.composition(pbmc, "titan", "cell_type"))
    assert len(set(get_legend_colors(ax).values())) == len(get_legend_colors(ax)) > 30


def test_simplex_reads_mudata_columns_and_colors(bulk):
    data = mudata.MuData({"rna": bulk.copy(), "other": ad.AnnData(obs=bulk.obs[[]].iloc[::-1])})
    data.obs["site"] = pd.Categorical(np.where(data.obs_names.isin(bulk.obs_names[:10]), "a", "b"))
    data.uns["site_colors"] = ["#010101", "#020202"]
    assert get_legend_colors(cs.pl.simplex(data, "xdec", mod="rna", color="site")) == {"a": "#010101", "b": "#020202"}


def test_plots_use_user_axes_and_call_show(bulk, monkeypatch):
    show_calls = []
    monkeypatch.setattr(plt, "show", lambda: show_calls.append(1))
    figure, axes = plt.subplots(1, 4, figsize=(9, 2))
    assert cs.pl.simplex(bulk, "xdec", ax=axes[0]) is axes[0]
    assert cs.pl.embedding(bulk, "xdec", ax=axes[1:], show=True) is figure
    assert (show_calls, len(plt.get_fignums()), list(figure.get_size_inches())) == ([1], 1, [9, 2])
    with pytest.raises(ValueError, match="3 panels, but ax has 1"):
        cs.pl.embedding(bulk, "xdec", ax=axes[0])


@pytest.mark.parametrize(
    ("name", "arguments", "options", "message"),
    [
        ("embedding", ["titan", "Topic_99"], {}, "not in the components"),
        ("embedding", ["titan"], {"basis": "phate"}, "basis="),
        ("embedding", ["nothing"], {}, "'nothing' is not in"),
        ("spatial", ["titan"], {}, "spatial_key"),
        ("simplex", ["titan"], {}, "do not sum to 1"),
        ("heatmap", ["titan"], {"mask_obs": np.arange(700) < 20}, "excluded from the fit"),
        ("enrichment", ["titan"], {"max_fdr": 0}, "Raise max_fdr"),
        ("stability", ["titan"], {}, "Run cs.tl.stability"),
        ("selection", ["titan_enrich"], {}, "no curve"),
    ],
)
def test_plots_raise_on_invalid_input_without_creating_figure(cells, name, arguments, options, message):
    with pytest.raises((KeyError, ValueError), match=message):
        getattr(cs.pl, name)(cells, *arguments, **options)
    assert not plt.get_fignums()


def test_embedding_rasterizer_matches_matplotlib():
    xy = np.random.default_rng(0).random((60_000, 2)) ** [1, 2]
    xy = xy[xy.sum(axis=1) < 1]
    adata = ad.AnnData(obs=pd.DataFrame({"v": xy[:, 1]}, index=np.arange(len(xy)).astype(str)), obsm={"X_umap": xy})
    ax = cs.pl.embedding(adata, "v", size=6)
    ax.set_xlim(0.1, 0.9)  # some points are now outside the view

    def render_pixels():
        ax.figure.canvas.draw()
        return np.array(ax.figure.canvas.buffer_rgba(), dtype=float)

    rasterized, file = render_pixels(), io.BytesIO()
    ax.figure.savefig(file, format="pdf", dpi=300)
    assert 10_000 < file.tell() < 1_000_000
    ax.collections[0].set_rasterized(False)  # delegates the drawing to matplotlib
    assert 0 < np.abs(rasterized - render_pixels()).mean() < 2


@pytest.mark.parametrize(("x", "text"), [(0.5, "over"), (3.0, "outside"), (0.1, "$x$")])
def test_assert_legible_fails_on_overlap_clipping_and_mathtext(x, text):
    ax = plt.subplots()[1]
    ax.text(0.5, 0.5, "under")
    assert_legible(ax)
    ax.text(x, 0.5, text)
    with pytest.raises(AssertionError):
        assert_legible(ax)


def test_composition_thins_tick_labels_on_small_axes():
    bulk, cells = cs.datasets.bulk_mixtures(n_samples=100, n_genes=200)
    cs.tl.xdec(bulk, reference=cells, reference_key="cell_type", n_bootstrap=0)
    _, ax = plt.subplots(figsize=(4, 4))
    cs.pl.composition(bulk, "xdec", ax=ax)
    boxes = [label.get_window_extent() for label in ax.get_xticklabels()]
    assert 10 < len(boxes) < 100
    assert not any(a.overlaps(b) for a, b in pairwise(boxes))
    assert get_label_texts(ax.get_xticklabels()) == list(bulk.obs_names[ax.get_xticks().astype(int)])


def test_trend_on_user_axes_row_has_one_legend_and_all_x_labels(bulk):
    _, axes = plt.subplots(1, 5, figsize=(15, 3))
    cs.pl.trend(bulk, SPECIAL_NAMES[0], bulk.var_names[:5], groupby="arm", ax=axes)
    assert [ax.get_legend() is not None for ax in axes] == [False] * 4 + [True]
    assert [bool(ax.get_ylabel()) for ax in axes] == [True] + [False] * 4
    assert all(ax.get_xlabel() for ax in axes)


def test_top_genes_omits_genes_with_zero_score(pbmc):
    cs.tl.from_loadings(pbmc, pd.DataFrame({"a": {"NKG7": 2, "GNLY": 1}, "b": {"CD3D": 1}}).fillna(0), key_added="own")
    assert [
        [name for name in get_label_texts(ax.get_yticklabels()) if name] for ax in cs.pl.top_genes(pbmc, "own").axes
    ] == [
        ["NKG7", "GNLY"],
        ["CD3D"],
    ]


def test_composition_raises_on_module_scores(cells):
    new = cs.tl.project(cs.datasets.pbmc(), cells, "titan", method="module_score", copy=True)
    with pytest.raises(ValueError, match="no common baseline"):
        cs.pl.composition(new, "titan", "cell_type")
    assert get_label_texts(cs.pl.overview(new, "titan").axes[0].texts)[0].startswith("Mean module score")


def test_heatmap_shows_delta_control_means(cells):
    data = cs.tl.delta_control(cells, "titan", "cell_type", control="CD19+ B", copy=True)
    cs.tl.rename(data, "titan", {"Topic_1": "ESR1"})
    ax, table = cs.pl.heatmap(data, "titan_delta_control", "cell_type"), data.uns["titan_delta_control"]["table"]
    means = table.pivot(index="component", columns="group", values="mean")
    assert_allclose(
        get_heatmap_values(ax),
        means.loc[get_label_texts(ax.get_yticklabels()), get_label_texts(ax.get_xticklabels())],
        atol=1e-5,
    )
    assert_allclose(
        get_scatter_points(cs.pl.embedding(data, "ESR1")), get_scatter_points(cs.pl.embedding(cells, "Topic_1"))
    )
