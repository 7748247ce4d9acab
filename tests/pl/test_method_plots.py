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
from helpers import round_trip


@pytest.fixture(scope="module")
def tissue(tmp_path_factory):
    adata = cs.datasets.tissue(4000, n_samples=2)
    cs.pp.normalize_markers(adata)
    cs.tl.mpi(adata)
    cs.tl.ccd_cmd(adata, groupby="sample", n_bootstrap=5, window_size=1e6)
    cs.tl.spatial_correlation(adata, "true_lineage", n_neighbors=20, n_permutations=3)
    cs.tl.ripley(adata, "true_lineage", n_radii=8)
    cs.tl.dremi(adata, "Ki67", ["PCNA", "MCM2"], layer="markers_normalized")
    return round_trip(adata, tmp_path_factory.mktemp("tissue"))


@pytest.fixture(scope="module")
def patients(tmp_path_factory):
    adata, reference = cs.datasets.bulk_mixtures(n_samples=80)
    rng = np.random.default_rng(0)
    adata.obs["arm"] = pd.Categorical(np.tile(["_a $^$", "b"], 40))
    adata.obs["months"], adata.obs["died"] = rng.integers(1, 60, 80), rng.random(80) < 0.6
    cs.tl.xdec(adata, reference=reference, reference_key="cell_type")
    cs.tl.assign(adata, "xdec", threshold=0)
    cs.tl.xdec_expression(adata, "xdec", groupby="arm")
    cs.tl.survival(adata, ["xdec", "arm"], time="months", event="died", sample_key=None)
    cs.tl.associate(adata, "xdec", "arm", sample_key=None)
    cs.tl.response(adata, "xdec", "died", sample_key=None, cv=3)
    cs.tl.decouple(adata, "Type_1", "Type_2", dataset_key="arm")
    return round_trip(adata, tmp_path_factory.mktemp("patients"))


def test_archetypes_markers_match_vertex_coordinates(tmp_path):
    adata = cs.datasets.curved_simplex(300, 3)
    adata.obsm["X_pca"] = np.linalg.svd(adata.X - adata.X.mean(axis=0), full_matrices=False)[0][:, :4]
    cs.tl.aanet(adata, 3, model="linear", use_rep="X_pca")
    adata.obsm["X_umap"] = adata.obsm["X_aanet"][:, :2] * 10
    adata = round_trip(adata, tmp_path)
    assert_allclose(cs.pl.archetypes(adata).collections[1].get_offsets(), [[10, 0], [0, 10], [0, 0]], atol=2)
    ax = cs.pl.archetypes(adata, basis="pca")
    assert_allclose(ax.collections[1].get_offsets(), adata.uns["aanet"]["archetypes"][:, :2])
    assert_allclose(get_scatter_points(ax), sort_points(adata.obsm["X_pca"][:, :2], adata.obs["aanet"].cat.codes))
    assert_legible(ax)


def test_drevi_image_matches_stored_density(tissue):
    ax, entry = cs.pl.drevi(tissue, y="MCM2"), tissue.uns["dremi"]
    row = list(entry["table"]["y"]).index("MCM2")
    assert_allclose(ax.images[0].get_array(), entry["drevi"][row] / entry["drevi"][row].max(axis=0))
    assert_allclose(ax.images[0].get_extent(), entry["extent"][row])
    assert f"null {entry['table']['null_mean'][row]:.2f}" in ax.texts[0].get_text()
    assert_legible(cs.pl.drevi(tissue))


def test_xdec_expression_bars_match_means_and_errors(patients):
    gene = patients.var_names[3]
    ax, table = cs.pl.xdec_expression(patients, "xdec", gene), patients.uns["xdec_expression"]["table"]
    rows = table[(table["gene"] == gene) & (table["group"] == "b")].set_index("component")
    rows, bars = rows.loc[get_label_texts(ax.get_xticklabels())], ax.containers[-1]
    assert_allclose(bars.datavalues, rows["mean"])
    assert_allclose([np.ptp(ends[:, 1]) / 2 for ends in bars.errorbar[2][0].get_segments()], rows["se"], rtol=1e-4)
    assert_legible(ax)


def test_flow_ribbon_widths_match_counts(patients):
    ax, counts = cs.pl.flow(patients, "arm", "xdec"), pd.crosstab(patients.obs["arm"], patients.obs["xdec"])
    right = [text.split(" (")[0] for text in get_label_texts(ax.texts)[2:]]
    counts = counts[right].to_numpy()
    for end in (0, 1):
        outlines = [ribbon.get_paths()[0].vertices for ribbon in ax.collections]
        widths = np.array([np.ptp(outline[outline[:, 0] == end, 1]) for outline in outlines])
        assert_allclose(80 * widths / widths.sum(), counts[counts > 0])
    assert_legible(ax)


def test_presence_heatmap_matches_stored_table(tmp_path):
    adata = cs.datasets.cohorts((200, 200), n_shared=2)
    cs.tl.gmdf(adata, "cohort", n_shared=2, n_specific=2, n_runs=4)
    ax, table = cs.pl.presence(round_trip(adata, tmp_path)), adata.uns["gmdf"]["presence"]
    rows, columns = (
        [name.split(" (")[0] for name in get_label_texts(ax.get_yticklabels())],
        get_label_texts(ax.get_xticklabels()),
    )
    assert_allclose(
        get_heatmap_values(ax), table.pivot(index="component", columns="dataset")["correlation"].loc[rows, columns]
    )
    marked = {(rows[int(y)], columns[int(x)]) for x, y in ax.collections[1].get_offsets()}
    assert marked == set(
        table.query("present and decided")[["component", "dataset"]].itertuples(index=False, name=None)
    )
    assert_legible(ax)


def test_decoupling_points_and_curve_match_result(patients):
    ax, subset = cs.pl.decoupling(patients, datasets="b"), patients[patients.obs["arm"] == "b"]
    codes = patients.obs["decouple"].cat.codes[subset.obs_names]
    assert_allclose(get_scatter_points(ax), sort_points(subset.obsm["X_xdec"][:, :2], codes))
    assert_allclose(ax.lines[0].get_xydata(), patients.uns["decouple"]["curve"].query("dataset == 'b'")[["x", "y"]])
    assert_legible(cs.pl.decoupling(patients))


def test_decoupling_is_unchanged_after_data_change(pbmc):
    cs.tl.decouple(pbmc, "CD3D", "NKG7")
    before = get_scatter_points(cs.pl.decoupling(pbmc))
    pbmc.X, pbmc.obs["CD3D"] = pbmc.X.log1p(), 0.0
    assert_allclose(get_scatter_points(cs.pl.decoupling(pbmc)), before)


def test_gates_overlays_sample_histograms_and_cutoffs(tissue):
    ax, entry = cs.pl.gates(tissue, "ki-67"), tissue.uns["markers_normalized"]
    rows = (entry["table"]["marker"] == "Ki67").to_numpy()
    assert ax.get_yscale() == "log"
    assert_allclose([patch.get_data().values for patch in ax.patches], entry["histogram"]["counts"][rows])
    assert_allclose([line.get_xdata()[0] for line in ax.lines], np.log2(entry["table"]["gate"][rows] + 1))
    assert_legible(cs.pl.gates(tissue, ["Ki67", "PCNA", "MCM2", "p21", "p27"]))


def test_gates_draws_mixture_and_lowest_confidence_first():
    adata = cs.datasets.tissue(1000, n_samples=1)[:, ["Ki67", "PCNA"]].copy()
    cs.pp.normalize_markers(adata, model={"Ki67": "two"}, gates={"PCNA": 1500})
    uncertain, fitted = cs.pl.gates(adata).axes
    assert uncertain.get_title() == "PCNA"
    assert_allclose(fitted.lines[1].get_ydata(), adata.uns["markers_normalized"]["histogram"]["positive"][0])


def test_mpi_bars_match_label_fractions(tissue):
    ax = cs.pl.mpi(tissue)
    assert_allclose(get_bar_heights(ax), pd.crosstab(tissue.obs["sample"], tissue.obs["mpi"], normalize="index"))
    assert_allclose(ax.collections[-1].get_offsets()[:, 1], tissue.uns["mpi"]["table"]["ki67_positive"])
    assert get_label_texts(ax.get_legend().get_texts())[-2:] == ["95% under gate shifts", "Ki-67 positive"]
    assert_legible(ax)
    assert list(get_legend_colors(cs.pl.spatial(tissue, "mpi").axes[1])) == list(tissue.obs["mpi"].cat.categories)


def test_marker_combinations_bars_match_cell_counts(tissue):
    names = ["Ki67", "PCNA", "p21"]
    bars, dots = cs.pl.marker_combinations(tissue, names).axes
    positive = tissue[:, names].layers["markers_normalized"] > 0
    members = dots.collections[0].get_facecolors()[:, 0].reshape(3, -1) < 0.5
    expected = [100 * (positive == member).all(axis=1).mean() for member in members.T]
    assert_allclose([bar.get_height() for bar in bars.patches], expected)
    assert sum(expected) == pytest.approx(100)
    assert_legible(cs.pl.marker_combinations(tissue))


def test_spatial_correlation_and_ripley_curves_match_tables(tissue):
    sample = tissue.obs["sample"].iloc[0]
    table = tissue.uns["true_lineage_spatial_correlation"]["table"]
    rows = table.query("sample == @sample and source == target == 'immune'")
    ax = cs.pl.spatial_correlation(tissue, "true_lineage", "immune", samples=sample)
    assert_allclose(ax.lines[0].get_xydata(), rows[["distance", "correlation"]])
    assert_allclose(ax.lines[1].get_ydata(), rows["fitted"])
    rows = tissue.uns["true_lineage_ripley"]["table"].query(
        "sample == @sample and source == 'immune' and target == 'stromal'"
    )
    ax = cs.pl.ripley(tissue, "true_lineage", "immune", target="stromal", samples=sample)
    assert_allclose(ax.lines[0].get_ydata(), rows["L_corrected"] - rows["radius"])
    assert_legible(cs.pl.spatial_correlation(tissue, "true_lineage"))


def test_cycle_ring_and_coherence_match_tables(tissue):
    figure, table = cs.pl.cycle_ring(tissue), tissue.uns["ccd_cmd"]["coherence"]
    for ax, row in zip(figure.axes, table.itertuples(), strict=True):
        subset = tissue[(tissue.obs["sample"] == row.group) & tissue.obs["ccd_cmd_time"].notna()]
        assert_allclose(get_scatter_points(ax), sort_points(subset.obsm["X_ccd_cmd"], subset.obs["ccd_cmd_time"]))
        assert_allclose([*ax.patches[0].center, ax.patches[0].width / 2], [row.center_x, row.center_y, row.radius])
    assert_legible(figure)
    ax = cs.pl.coherence(tissue)
    assert_allclose(ax.collections[2].get_offsets(), table[["cfd", "iov"]])
    for row in table.itertuples():
        regions = zip(("coherent", "skewed", "non-canonical"), ax.collections[3:], strict=True)
        assert [name for name, area in regions if area.get_paths()[0].contains_point((row.cfd, row.iov))] == [
            row.coherence
        ]
    assert_legible(ax)
    windows = tissue.uns["ccd_cmd"]["windows"].dropna(subset="cfd")
    assert_allclose(cs.pl.coherence(tissue, windows=True).collections[0].get_offsets(), windows[["cfd", "iov"]])


def test_cycle_markers_image_matches_binned_means(tissue):
    ax = cs.pl.cycle_markers(tissue, groups=0, n_bins=4)
    subset = tissue[
        (tissue.obs["sample"] == tissue.obs["sample"].cat.categories[0]) & tissue.obs["ccd_cmd_time"].notna()
    ]
    values = subset[:, get_label_texts(ax.get_yticklabels())].to_df("markers_normalized")
    means = ((values - values.mean()) / values.std(ddof=0)).groupby(subset.obs["ccd_cmd_time"] // 0.25).mean()
    assert_allclose(ax.images[0].get_array(), means.T, atol=1e-4)
    assert (np.diff(means.to_numpy().argmax(axis=0)) >= 0).all()
    assert_legible(cs.pl.cycle_markers(tissue, kind="lines"))


def test_survival_curves_and_at_risk_counts_match_data(patients):
    ax = cs.pl.survival(patients, features="arm")
    curve = patients.uns["survival"]["curves"].query("feature == 'arm' and group == 'b'")
    assert_allclose(ax.lines[2].get_xydata(), curve[["time", "survival"]])
    assert ax.lines[2].get_drawstyle() == "steps-post"
    months, ticks = patients.obs["months"][1::2], ax.get_xticks()
    assert get_label_texts(ax.texts)[-len(ticks) :] == [str((months >= tick).sum()) for tick in ticks]
    figure = cs.pl.survival(patients)
    assert get_titles(figure) == ["Type_1", "Type_2", "Type_3", "Type_4", "arm"]
    assert_legible(figure)


def test_roc_area_equals_stored_auc(patients):
    ax = cs.pl.roc(patients)
    x, y = ax.lines[1].get_data()
    assert np.trapezoid(y, x) == pytest.approx(patients.uns["response"]["table"]["auc"].item())
    assert_legible(ax)


@pytest.mark.parametrize(("key", "column"), [("associate", "effect"), ("survival", "hazard_ratio")])
def test_effects_intervals_match_table(patients, key, column):
    ax, table = cs.pl.effects(patients, key), patients.uns[key]["table"]
    assert_allclose([ends[:, 0] for ends in ax.collections[0].get_segments()], table[["ci_low", "ci_high"]])
    assert_allclose(ax.collections[1].get_offsets()[:, 0], table[column])
    assert ax.get_xlabel().startswith("Difference" if key == "associate" else "Hazard ratio")
    assert "slope" not in ax.get_xlabel()
    assert_legible(ax)
