import anndata as ad
import numpy as np
import pandas as pd
import pytest
from scipy.spatial import cKDTree

import cytostate as cs
from cytostate._data.container import Container
from cytostate._methods.spatial.correlation import compute_rank_sums
from cytostate._methods.spatial.knn import KnnIndex
from cytostate._methods.spatial.marks import Marks
from cytostate._numerics.parallel import ThreadExecutor
from cytostate._results.components import Components, build_component_fields
from cytostate._results.store import Writer
from helpers import assert_same, round_trip

TOOLS = {
    "spatial_correlation": lambda data, key="true_lineage", **options: cs.tl.spatial_correlation(data, key, **options),
    "ripley": lambda data, key="true_lineage", **options: cs.tl.ripley(data, key, **options),
    "smooth_labels": lambda data, key="true_lineage", **options: cs.tl.smooth_labels(data, key, **options),
    "distance_to": lambda data, key="true_lineage", **options: cs.tl.distance_to(data, key, "immune", **options),
}
for_each_tool = pytest.mark.parametrize("tool", TOOLS.values(), ids=TOOLS)


@pytest.fixture
def slide():
    return cs.datasets.tissue(1500, n_samples=1)


def make_cells(points, **obs):
    return ad.AnnData(obs=pd.DataFrame(obs, index=[f"c{i}" for i in range(len(points))]), obsm={"spatial": points})


def select_pair(table, source, target):
    return table[(table["source"] == source) & (table["target"] == target)]


def compute_pearson_by_rank(points, x, y, sources, targets, k):
    distances, indices = cKDTree(points[targets]).query(points[sources], k + 1)
    neighbors = np.flatnonzero(targets)[np.where(distances[:, :1] == 0, indices[:, 1:], indices[:, :-1])]
    return [np.corrcoef(x[sources], y[column])[0, 1] for column in neighbors.T]


@pytest.fixture
def cycif(reference):
    table = pd.read_csv(reference / "data/cycif_scimap_example.csv.gz")
    positive = {name: (table[name] > table[name].quantile(0.7)).to_numpy() for name in ("KI67", "CD3D")}
    return make_cells(table[["X_position", "Y_position"]].to_numpy(), **positive)


@pytest.mark.parametrize(("other", "column"), [("KI67", "self_ki67"), ("CD3D", "cross_ki67_to_cd3d")])
def test_spatial_correlation_matches_published_implementation(reference, cycif, other, column):
    expected = pd.read_csv(reference / "expected/proliferation/spatial_knn_corr.csv")[1:]
    cs.tl.spatial_correlation(cycif, "KI67", neighbor_key=other)
    actual = select_pair(cycif.uns["KI67_spatial_correlation"]["table"], "True", "True")
    np.testing.assert_allclose(actual["distance"], expected["r"], atol=1e-9)
    np.testing.assert_allclose(actual["correlation"], expected[column], atol=0.01)
    # The authors standardise once over all cells; our counts of pairs give that version too.
    all_cells = np.arange(cycif.n_obs)
    knn_index = KnnIndex.from_points(cycif.obsm["spatial"], all_cells, all_cells)
    x, y = (cycif.obs[name].to_numpy(dtype=np.uint8)[knn_index.queries.order] for name in ("KI67", other))
    counts = compute_rank_sums(knn_index, [(Marks(x, 2), Marks(y, 2))], 100, ThreadExecutor(1))[1][0]
    x_scores, y_scores = ((np.arange(2) - v.mean()) / v.std(ddof=1) for v in (x, y))
    np.testing.assert_allclose(x_scores @ (counts @ y_scores) / cycif.n_obs, expected[column], atol=1e-9)


def test_ripley_matches_published_implementation(reference, cycif):
    expected = pd.read_csv(reference / "expected/proliferation/spatial_ripley.csv")
    cs.tl.ripley(cycif, "KI67", max_distance=200, n_radii=20)
    actual = select_pair(cycif.uns["KI67_ripley"]["table"], "True", "True")
    np.testing.assert_allclose(actual[["radius", "K", "L"]], expected[["r", "K", "L"]], rtol=0, atol=1e-9)


@pytest.mark.parametrize("two_groups", [False, True])
def test_spatial_correlation_of_labels_matches_pearson(slide, two_groups):
    state, lineage = slide.obs["true_state"].to_numpy(), slide.obs["true_lineage"].to_numpy()
    tumour = lineage == "epithelial"
    options = {"neighbor_key": "true_lineage", "mask_neighbors": ~tumour} if two_groups else {}
    cs.tl.spatial_correlation(slide, "true_state", mask_obs=tumour, n_neighbors=12, key_added="out", **options)
    target, y, from_points = ("immune", lineage, ~tumour) if two_groups else ("arrested", state, tumour)
    expected = compute_pearson_by_rank(
        slide.obsm["spatial"], state == "proliferative", y == target, tumour, from_points, 12
    )
    np.testing.assert_allclose(select_pair(slide.uns["out"]["table"], "proliferative", target)["correlation"], expected)
    summary = select_pair(slide.uns["out"]["summary"], "proliferative", target).iloc[0]
    assert summary["correlation"] == pytest.approx(expected[4])
    assert (summary["n_source"], summary["n_target"]) == ((state == "proliferative").sum(), (y == target).sum())


def test_spatial_correlation_of_numeric_marks_matches_pearson(slide):
    mask, points = np.arange(slide.n_obs) % 7 > 0, slide.obsm["spatial"]
    weights = np.column_stack([slide.X[:, 2], slide.X[:, 3], np.full(slide.n_obs, 0.1)]).astype(np.float32)

    def store_components():
        container, empty = Container(slide), np.empty((0, 3))
        result = Components(["A", "B", "flat"], "usage", weights[mask], mask, np.array([]), empty, empty, {})
        Writer(container, "fit", "gmdf").write(build_component_fields(container, "fit", result), {})

    store_components()
    cs.tl.spatial_correlation(slide, "fit", n_neighbors=10, n_permutations=3)
    table = slide.uns["fit_spatial_correlation"]["table"]
    expected = compute_pearson_by_rank(points, weights[:, 0], weights[:, 1], mask, mask, 10)
    np.testing.assert_allclose(select_pair(table, "A", "B")["correlation"], expected)
    assert select_pair(table, "flat", "A")[["correlation", "pvalue"]].isna().all(axis=None)
    cs.tl.assign(slide, "fit")
    cs.tl.smooth_labels(slide, "fit", key_added="smooth")
    cs.tl.rename(slide, "fit", {"A": "first"})
    assert_same(
        select_pair(slide.uns["fit_spatial_correlation"]["table"], "first", "B")["correlation"], expected, rtol=1e-7
    )
    assert slide.uns["smooth"]["classes"][0] == slide.obs["smooth"].cat.categories[0] == "first"
    store_components()
    assert "fit_spatial_correlation" not in slide.uns
    cs.tl.spatial_correlation(slide, "Area", neighbor_key="true_lineage", n_neighbors=10, key_added="out")
    immune, all_cells = (slide.obs["true_lineage"] == "immune").to_numpy(), np.ones(slide.n_obs, dtype=bool)
    expected = compute_pearson_by_rank(points, slide.obs["Area"].to_numpy(), immune, all_cells, all_cells, 10)
    np.testing.assert_allclose(select_pair(slide.uns["out"]["table"], "Area", "immune")["correlation"], expected)


def test_spatial_correlation_recovers_length_scale_of_line_tessellation():
    # Between random straight cuts, the chance that two cells share a tile falls exponentially with their distance.
    rng = np.random.default_rng(0)
    points = rng.random((40_000, 2)) * 2000
    tiles = np.zeros(len(points), dtype=np.int64)
    for angle, offset in zip(rng.random(150) * np.pi, np.linspace(-1500, 1500, 150), strict=True):
        tiles += ((points - 1000) @ [np.cos(angle), np.sin(angle)] > offset) * rng.integers(2**40)
    tiles = np.unique(tiles, return_inverse=True)[1]
    adata = make_cells(points, tile=(rng.random(tiles.max() + 1) < 0.5)[tiles], noise=rng.random(len(points)) < 0.5)
    for key in ("tile", "noise"):
        cs.tl.spatial_correlation(adata, key, key_added=f"of_{key}")
    fit = select_pair(adata.uns["of_tile"]["summary"], "True", "True").iloc[0]
    assert fit["well_fitted"]
    assert fit["l1" if fit["a1"] > fit["a2"] else "l2"] == pytest.approx(np.pi / 2 * 3000 / 150, rel=0.2)
    assert not adata.uns["of_noise"]["summary"]["well_fitted"].any()


def test_spatial_correlation_residual_limit_scales_with_n_neighbors():
    adata = cs.datasets.tissue(4000, n_samples=1)
    cs.tl.spatial_correlation(adata, "true_state", n_neighbors=400)
    fit = select_pair(adata.uns["true_state_spatial_correlation"]["summary"], "proliferative", "proliferative").iloc[0]
    assert fit["residual"] > 0.05
    assert fit["well_fitted"]


@pytest.mark.parametrize("name", ["spatial_correlation", "ripley"])
def test_spatial_permutation_tests_detect_clustering_and_are_calibrated(slide, name):
    options = {"n_neighbors": 5} if name == "spatial_correlation" else {"max_distance": 30, "n_radii": 5}
    TOOLS[name](slide, n_permutations=39, key_added="out", **options)
    assert select_pair(slide.uns["out"]["summary"], "epithelial", "epithelial")["pvalue"].item() == 1 / 40
    rng = np.random.default_rng(0)
    adata = make_cells(rng.random((6000, 2)) * 80, label=rng.choice(["a", "b"], 6000), sample=np.arange(6000) // 60)
    TOOLS[name](adata, "label", n_permutations=19, key_added="out", **options)
    pvalues = select_pair(adata.uns["out"]["summary"], "a", "a")["pvalue"]
    assert (pvalues <= 0.1).mean() < 0.18
    assert 0.44 < pvalues.mean() < 0.65


def test_ripley_corrected_l_is_unbiased_by_tissue_shape():
    rng = np.random.default_rng(0)
    points = rng.random((4000, 2)) * 300 + 1e5 * rng.integers(0, 2, (4000, 2))
    adata = make_cells(points, label=rng.choice(["a", "b"], 4000))
    cs.tl.ripley(adata, "label", n_radii=10)
    table = adata.uns["label_ripley"]["table"]
    assert 100 <= table["radius"].max() <= 300
    assert (table["L"] > 50 * table["radius"]).all()
    np.testing.assert_allclose(table["L_corrected"], table["radius"], rtol=0.03)


def test_smooth_labels_and_distance_to_match_kdtree(slide):
    points, codes = slide.obsm["spatial"], slide.obs["true_lineage"].cat.codes.to_numpy()
    cs.tl.smooth_labels(slide, "true_lineage", n_neighbors=9, key_added="smooth")
    fractions = np.eye(3)[codes[cKDTree(points).query(points, 10)[1]]].mean(axis=1)
    np.testing.assert_allclose(slide.obsm["X_smooth"], fractions, atol=1e-6)
    np.testing.assert_array_equal(slide.obs["smooth"].cat.codes, (fractions + 0.01 * np.eye(3)[codes]).argmax(axis=1))
    cs.tl.distance_to(slide, "true_lineage", ["immune", "stromal"])
    distances = cKDTree(points[codes > 0]).query(points, 2)[0]
    expected = np.where(codes > 0, distances[:, 1], distances[:, 0])
    np.testing.assert_allclose(slide.obs["distance_to_immune_stromal"], expected, rtol=1e-6)


@for_each_tool
def test_spatial_tools_are_independent_of_other_samples_and_n_jobs(tool):
    adata = cs.datasets.tissue(3000)
    alone = tool(adata[adata.obs["sample"] == "sample_2"], key_added="out", copy=True)
    serial, both = (tool(adata, key_added="out", copy=True, n_jobs=n_jobs) for n_jobs in (1, 2))
    assert_same(serial, both)
    assert_same(
        *(obs.drop(columns="cytostate_run_id") for obs in (both.obs[both.obs["sample"] == "sample_2"], alone.obs))
    )
    for name in {"table", "summary"} & set(both.uns["out"]):
        assert_same(both.uns["out"][name].query("sample == 'sample_2'").reset_index(drop=True), alone.uns["out"][name])


@for_each_tool
@pytest.mark.filterwarnings("ignore:Only one cell is")
def test_spatial_tools_with_degenerate_samples_round_trip(tool, slide, tmp_path):
    from mudata import MuData

    labels = slide.obs["true_lineage"].cat.rename_categories({"stromal": "T/NK"}).cat.add_categories(["excluded", "x"])
    labels.iloc[:4], labels.iloc[10:20], labels.iloc[20:30] = "immune", np.nan, "excluded"
    slide.obs["true_lineage"], slide.obs["sample"] = labels, np.repeat([1, 3, 7], [1, 3, slide.n_obs - 4])
    slide.obsm["spatial"] = np.round(slide.obsm["spatial"] / 20).astype(np.int32) * 20
    mdata = MuData({"protein": slide.copy()})
    tool(slide, key_added="out"), tool(slide, key_added="out"), tool(mdata, key_added="out")
    assert_same(round_trip(slide, tmp_path), slide)
    assert_same(mdata["protein"], slide)
    if "summary" in slide.uns["out"]:
        summary = slide.uns["out"]["summary"]
        assert list(summary["source"].cat.categories) == ["epithelial", "immune", "T/NK"]
        assert summary.query("sample == '7'").iloc[:, :7].notna().all(axis=None)
        assert summary.query("sample == '1'").iloc[:, 6].isna().all()


def test_spatial_tools_return_nan_for_sample_without_class(slide):
    slide.obs["sample"] = np.where(slide.obs["true_lineage"] == "stromal", "b", "a")
    with pytest.warns(UserWarning, match="in the samples 'b'"):
        cs.tl.distance_to(slide, "true_lineage", "immune")
    np.testing.assert_array_equal(slide.obs["distance_to_immune"].isna(), slide.obs["sample"] == "b")
    for name in ("ripley", "spatial_correlation"):
        TOOLS[name](slide, mask_neighbors=slide.obs["sample"] == "a", n_permutations=2, key_added=name)
        summary = slide.uns[name]["summary"]
        assert summary.query("sample == 'b'")["pvalue"].isna().all()
        assert select_pair(summary, "immune", "immune")["pvalue"].notna().tolist() == [True, False]


@for_each_tool
@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"key": "lineage"}, KeyError, "Did you mean 'true_lineage'"),
        ({"key": "name"}, ValueError, "the limit is 250"),
        ({"key": "empty"}, ValueError, "missing or 'excluded' for all"),
        ({"spatial_key": "with_nan"}, ValueError, "NaN or inf in 1 rows"),
        ({"spatial_key": "xyz"}, ValueError, "has 3 columns"),
        ({"sample_key": "core"}, KeyError, "'core' is not in .obs"),
        ({"key_added": "read_cells"}, ValueError, "key_added"),
    ],
)
def test_spatial_tools_invalid_input_raises_without_mutation(tool, slide, options, error, message):
    slide.obs["name"], slide.obs["empty"] = slide.obs_names, "excluded"
    slide.obsm["with_nan"], slide.obsm["xyz"] = slide.obsm["spatial"].copy(), slide.X[:, :3]
    slide.obsm["with_nan"][0] = np.nan
    before = slide.copy()
    with pytest.raises(error, match=message):
        tool(slide, **options)
    assert_same(slide, before)
