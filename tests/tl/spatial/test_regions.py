"""tl.assign_regions, SpatialData input, and spatial results at the sample level."""

import json

import anndata as ad
import numpy as np
import pandas as pd
import pytest
import shapely

import cytostate as cs
from drawn import assert_legible, get_heatmap_values
from helpers import assert_same

TUMOUR = shapely.Point(50, 50).buffer(40).difference(shapely.box(20, 40, 35, 60))
NECROSIS = shapely.Point(65, 50).buffer(10)


def make_cells(points):
    return ad.AnnData(obs=pd.DataFrame(index=np.arange(len(points)).astype(str)), obsm={"spatial": np.asarray(points)})


def make_feature(geometry, name=None, object_type="annotation"):
    properties = {"objectType": object_type} | ({"classification": {"name": name}} if name else {})
    return {"type": "Feature", "geometry": shapely.geometry.mapping(geometry), "properties": properties}


@pytest.fixture
def cells():
    return make_cells(np.random.default_rng(0).uniform(0, 100, (3000, 2)))


@pytest.fixture(scope="module")
def cohort():
    data = cs.datasets.tissue(9000, n_samples=3)
    cs.pp.normalize_markers(data)
    cs.tl.spatial_correlation(data, "true_lineage")
    cs.tl.ccd_cmd(data, groupby="sample", mask_obs=data.obs["true_state"] == "proliferative")
    return data


@pytest.mark.parametrize("order", [1, -1])
def test_assign_regions_matches_shapely_with_holes_and_overlaps(cells, order, tmp_path):
    features = [
        make_feature(TUMOUR, "Tumor"),
        make_feature(NECROSIS, "Necrosis"),
        make_feature(shapely.box(0, 0, 9, 9), "Immune cells", "detection"),
        make_feature(shapely.LineString([(0, 0), (99, 99)]), "Ruler"),
    ]
    path = tmp_path / "regions.geojson"
    path.write_text(json.dumps({"type": "FeatureCollection", "features": features[::order]}))
    cs.tl.assign_regions(cells, path)
    points = shapely.points(cells.obsm["spatial"])
    expected = np.select([NECROSIS.contains(points), TUMOUR.contains(points)], ["Necrosis", "Tumor"], "outside")
    np.testing.assert_array_equal(cells.obs["roi"], expected)
    distances = shapely.distance(points, TUMOUR.boundary.union(NECROSIS.boundary))
    np.testing.assert_allclose(cells.obs["roi_distance"], np.where(expected == "outside", 1, -1) * distances, atol=0.01)


def test_assign_regions_ignores_border_within_one_class():
    data = make_cells([[9.0, 5.0], [30.0, 5.0]])
    cs.tl.assign_regions(data, [shapely.box(0, 0, 10, 10), shapely.box(10, 0, 20, 10)])
    np.testing.assert_allclose(data.obs["roi_distance"], [-5, 10], atol=1e-4)


def test_assign_regions_repairs_self_intersecting_outline():
    data = make_cells([[1.0, 5.0], [9.0, 5.0], [5.0, 1.0]])
    cs.tl.assign_regions(data, [make_feature(shapely.Polygon([(0, 0), (10, 10), (10, 0), (0, 10)]), "Tumor")])
    assert list(data.obs["roi"]) == ["Tumor", "Tumor", "outside"]


def test_assign_regions_needs_regions_per_sample(cells):
    cells.obs["sample"] = np.resize(["a", "b"], cells.n_obs)
    with pytest.raises(ValueError, match="dict by sample"):
        cs.tl.assign_regions(cells, [TUMOUR])
    with pytest.raises(KeyError, match="'c' is not in the samples"):
        cs.tl.assign_regions(cells, {"c": [TUMOUR]})
    cs.tl.assign_regions(cells, {"b": [TUMOUR]})
    np.testing.assert_array_equal(cells.obs["roi"] == "excluded", cells.obs["sample"] == "a")


def test_assign_regions_raises_on_other_unit_and_accepts_scale(cells):
    in_pixels = [shapely.transform(NECROSIS, lambda xy: 4 * xy)]
    with pytest.raises(ValueError, match="scale="):
        cs.tl.assign_regions(cells, in_pixels)
    scaled = cs.tl.assign_regions(cells, in_pixels, scale=0.25, copy=True)
    assert_same(scaled.obs["roi"], cs.tl.assign_regions(cells, [NECROSIS], copy=True).obs["roi"])


@pytest.mark.filterwarnings("ignore::FutureWarning", "ignore::DeprecationWarning", "ignore::UserWarning")
def test_spatialdata_input_uses_element_centroids_and_survives_write(tmp_path):
    sd = pytest.importorskip("spatialdata")
    import geopandas

    rng = np.random.default_rng(0)
    points, table = rng.uniform(0, 100, (700, 2)), ad.AnnData(rng.poisson(3, (700, 4)).astype(np.float32))
    table.var_names = list("ABCD")
    table.obs["region"], table.obs["id"] = pd.Categorical(["cells"] * 700), np.arange(700)[::-1]
    outlines = geopandas.GeoDataFrame({"name": ["Tumor", "Necrosis"]}, geometry=[TUMOUR, NECROSIS])
    data = sd.SpatialData(
        shapes={
            "cells": sd.models.ShapesModel.parse(points[::-1], geometry=0, radius=1.0),
            "outlines": sd.models.ShapesModel.parse(outlines),
        },
        tables={"table": sd.models.TableModel.parse(table, region="cells", region_key="region", instance_key="id")},
    )
    result = cs.tl.assign_regions(data, data["outlines"], copy=True)
    assert "roi" not in data["table"].obs
    np.testing.assert_array_equal(result["table"].obs["roi"] == "Necrosis", shapely.contains_xy(NECROSIS, *points.T))
    cs.tl.score_colocalization(result, "roi", "A")
    cs.tl.rank_ligand_receptors(result, "roi", pairs=pd.DataFrame({"ligand": ["A"], "receptor": ["B"]}))
    result.write(tmp_path / "tissue.zarr")
    reloaded = sd.read_zarr(tmp_path / "tissue.zarr")
    for key in ("colocalization", "roi_ligand_receptors"):
        assert_same(reloaded["table"].uns[key], result["table"].uns[key])
    assert_legible(cs.pl.spatial(reloaded, "roi"))
    assert cs.get.by_sample(reloaded, "colocalization:Tumor~A", "region").shape == (1, 2)


def test_assign_regions_needs_scale_for_qupath_regions_and_cells_in_micrometres(cells):
    cells.uns["spatial_unit"] = "µm"
    with pytest.raises(ValueError, match="QuPath writes regions in pixels"):
        cs.tl.assign_regions(cells, [make_feature(TUMOUR, "Tumor")])
    cs.tl.assign_regions(cells, [make_feature(TUMOUR, "Tumor")], scale=0.5)
    np.testing.assert_array_equal(
        cells.obs["roi"] == "Tumor", shapely.contains_xy(TUMOUR, *2 * cells.obsm["spatial"].T)
    )


def test_assign_regions_ignores_detections_in_geodataframe(cells):
    geopandas = pytest.importorskip("geopandas")
    features = [make_feature(TUMOUR, "Tumor"), make_feature(NECROSIS, "Positive", "cell")]
    cs.tl.assign_regions(cells, geopandas.GeoDataFrame.from_features(features))
    assert list(cells.obs["roi"].cat.categories) == ["Tumor", "outside"]


@pytest.fixture
def slide():
    """Two tables with the same row names, on elements in different units, and outlines in a third unit."""
    sd = pytest.importorskip("spatialdata")
    import geopandas

    def scale_by(factor):
        return {"global": sd.transformations.Scale([factor, factor], axes=("x", "y"))}

    rng, tables = np.random.default_rng(0), {}
    outlines = geopandas.GeoDataFrame({"name": ["Tumor"]}, geometry=[shapely.box(0, 0, 5, 10)])
    shapes = {"outlines": sd.models.ShapesModel.parse(outlines, transformations=scale_by(10))}
    for name, factor in [("spots", 1), ("cells", 4)]:
        points = rng.uniform(0, 100, (300, 2))
        is_left = points[:, 0] < 50
        table = ad.AnnData(rng.poisson(np.where(is_left[:, None] == (np.arange(20) < 10), 0.8, 0.4)) + np.eye(300, 20))
        table.obs = table.obs.assign(region=pd.Categorical([name] * 300), id=np.arange(300), left=is_left)
        table.obsm["spatial"] = points / factor
        shapes[name] = sd.models.ShapesModel.parse(
            points / factor, geometry=0, radius=1.0, transformations=scale_by(factor)
        )
        tables[f"{name}_table"] = sd.models.TableModel.parse(table, region=name, region_key="region", instance_key="id")
    return sd.SpatialData(shapes=shapes, tables=tables)


@pytest.mark.filterwarnings("ignore::FutureWarning", "ignore::DeprecationWarning", "ignore::UserWarning")
@pytest.mark.parametrize("has_obsm", [True, False])
def test_spatialdata_elements_are_aligned_by_their_transformations(slide, has_obsm):
    table = slide["cells_table"]
    if not has_obsm:
        del table.obsm["spatial"]
    cs.tl.assign_regions(slide, slide["outlines"], mod="cells_table")
    np.testing.assert_array_equal(table.obs["roi"] == "Tumor", table.obs["left"])
    cs.tl.score_colocalization(slide, "left", "left", mod="cells_table", other_mod="spots_table")
    assert table.uns["colocalization"]["table"].loc[0, "effect"] > 0.9
    assert table.uns["colocalization"]["table"].eval("(source == target) == (effect > 0)").all()
    cs.tl.map_spots(slide, slide, "left", mod="cells_table", reference_mod="spots_table", key_added="mapped")
    assert table.uns["mapped"]["prior_strength"] > 0


def test_map_spots_solves_spots_alone_if_samples_are_ambiguous():
    reference = cs.datasets.pbmc()
    spots = cs.datasets.pseudospots(reference, "cell_type", n_spots=36, spatial=True)
    spots.obs["sample"], spots.obs["library_id"] = np.resize(["a", "b"], 36), np.repeat(["c", "d"], 18)
    cs.tl.map_spots(spots, reference, "cell_type", n_top_genes=100)
    assert spots.uns["cell_type"]["prior_strength"] == 0


def test_by_sample_returns_correlations_decay_lengths_and_coherence_class(cohort):
    key = "true_lineage_spatial_correlation"
    pair = f"{key}:epithelial~epithelial"
    table = cs.get.by_sample(cohort, [key, f"{pair}:l2", "ccd_cmd:coherence"], "sample")
    summary = cohort.uns[key]["summary"].query("source == 'epithelial' and target == 'epithelial'")
    np.testing.assert_allclose(table[pair], summary["correlation"])
    np.testing.assert_allclose(table[f"{pair}:l2"], summary["l2"].where(summary["well_fitted"]))
    assert table[f"{pair}:l2"].notna().any()
    assert list(table["ccd_cmd:coherence"]) == list(cohort.uns["ccd_cmd"]["coherence"]["coherence"])


def test_cohort_plots_draw_stored_values(cohort):
    summary = cohort.uns["true_lineage_spatial_correlation"]["summary"]
    summary = summary.query("source == 'epithelial' and target == 'epithelial'")
    ax = cs.pl.correlation_heatmap(cohort, "true_lineage")
    np.testing.assert_allclose(get_heatmap_values(ax)[0], summary["correlation"])
    assert_legible(ax)
    ax = cs.pl.decay_lengths(cohort, "true_lineage", "epithelial")
    np.testing.assert_allclose(ax.collections[0].get_offsets()[:, 0], summary.loc[summary["well_fitted"], "l1"])
    assert_legible(ax)
    data = cohort.copy()
    data.obs["phase"] = np.where(data.obs["ccd_cmd_time"] < 0.5, "early", "late")
    ax = cs.pl.cycle_density(data, "phase", groups=0, n_bins=2)
    np.testing.assert_allclose([line.get_ydata() for line in ax.lines[:2]], [[2, 0], [0, 2]])
    assert_legible(ax)


def test_spatial_correlation_of_marker_reads_normalized_layer(cohort):
    data = cohort.copy()
    data.obs["values"] = data.to_df("markers_normalized")["Ki67"]
    for key in ("Ki67", "values"):
        cs.tl.spatial_correlation(data, key, n_neighbors=10)
    assert_same(
        *(data.uns[f"{key}_spatial_correlation"]["table"]["correlation"] for key in ("Ki67", "values")), atol=1e-6
    )


def test_spatial_correlation_of_gene_is_free_of_library_size(cells):
    rng = np.random.default_rng(0)
    data = ad.AnnData(rng.poisson(5 + cells.obsm["spatial"][:, :1], (3000, 30)), obsm=dict(cells.obsm))
    cs.tl.spatial_correlation(data, "7", n_neighbors=10)
    assert data.uns["7_spatial_correlation"]["table"]["correlation"].abs().max() < 0.1


def test_stated_unit_labels_distance_axis(cohort):
    data = cohort.copy()
    data.uns["spatial_unit"] = "mm"
    cs.tl.ripley(data, "true_lineage", n_radii=3)
    assert cs.pl.ripley(data, "true_lineage", samples=0).get_xlabel() == "Radius r (mm)"


@pytest.mark.parametrize("neighbor_key", [None, "other"])
def test_ripley_pair_counts_with_duplicate_coordinates_match_brute_force(neighbor_key):
    rng = np.random.default_rng(0)
    points = rng.integers(6, size=(2500, 2)).astype(float)
    data = make_cells(points)
    data.obs["label"] = data.obs["other"] = pd.Categorical(labels := rng.integers(2, size=2500))
    cs.tl.ripley(data, "label", neighbor_key=neighbor_key, max_distance=2.5, n_radii=1)
    distances = np.linalg.norm(points[:, None] - points, axis=2)
    expected = np.eye(2)[labels].T @ ((distances > 0) & (distances < 2.5)) @ np.eye(2)[labels]
    np.testing.assert_array_equal(data.uns["label_ripley"]["table"]["n_pairs"], expected.ravel())


def test_distance_to_column_name_is_valid_in_spatialdata(cells):
    cells.obs["cell type"] = np.resize(["B cell", "T cell"], cells.n_obs)
    cs.tl.distance_to(cells, "cell type", "B cell")
    assert "distance_to_B_cell" in cells.obs
