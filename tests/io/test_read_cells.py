import json

import numpy as np
import pandas as pd
import pytest

import cytostate as cs
from helpers import assert_same, round_trip

MCMICRO = pd.DataFrame(
    {
        "CellID": [1, 2],
        "DNA_1": [900.5, 800],
        "KI67": [10, 20.25],
        "X_centroid": [10, 30],
        "Y_centroid": [8, 4.5],
        "Area": [50, 60],
    }
)


def make_qupath_table(name="{marker}: {compartment}: {statistic}", unit="µm"):
    table = pd.DataFrame(
        {
            "Image": ["a.tif", "b.tif"],
            "Object ID": ["x", "y"],
            "Classification": [None, "T/NK"],
            f"Centroid X {unit}": [1.5, 2],
            f"Centroid Y {unit}": [3, 4],
            "Nucleus: Area µm^2": [20.5, 30],
            "Nucleus/Cell area ratio": [0.5, 0.25],
        }
    )
    for marker, base in {"DAPI": 100, "Ki67": 200}.items():
        for compartment, step in {"Cell": 10, "Nucleus": 20, "Cytoplasm": 30}.items():
            for statistic, last in {"Mean": 1, "Max": 2}.items():
                table[name.format(marker=marker, compartment=compartment, statistic=statistic)] = base + step + last
    return table


@pytest.fixture
def write_table(tmp_path):
    def write_table(table, name="core.csv", **options):
        (tmp_path / name).parent.mkdir(exist_ok=True)
        table.to_csv(tmp_path / name, **{"index": False, **options})
        return tmp_path / name

    return write_table


@pytest.mark.parametrize(
    "options", [{}, {"sep": ";", "decimal": ","}, {"index": True}, {"encoding": "utf-8-sig", "lineterminator": "\r\n"}]
)
def test_read_cells_mcmicro_variants_give_same_result(write_table, options):
    adata = cs.io.read_cells(write_table(MCMICRO, **options), pixel_size=0.5)
    assert adata.to_df().to_dict("list") == {"DNA_1": [900.5, 800], "KI67": [10, 20.25]}
    assert adata.obs.to_dict("list") == {"sample": ["core", "core"], "CellID": [1, 2], "Area": [50, 60]}
    assert adata.obsm["spatial"].tolist() == [[5, 4], [15, 2.25]]
    assert adata.uns["read_cells"]["unit"] == "µm"


def test_read_cells_selects_masks_and_numbers_repeated_channels(write_table):
    table = MCMICRO.assign(a=1, b=2, c=3, d=4)
    table.columns = [*MCMICRO.columns, "CD3_cellMask", "CD3_nucleiMask", "BG", "BG"]
    assert cs.io.read_cells(write_table(table)).to_df().iloc[0, 2:].to_dict() == {"CD3": 2, "BG_1": 3, "BG_2": 4}
    selected = cs.io.read_cells(write_table(table), markers=["CD3", "Ki-67"], compartment={"CD3": "cell"})
    assert selected.to_df().iloc[0].to_dict() == {"CD3": 1, "KI67": 10}


@pytest.mark.parametrize("name", ["{marker}: {compartment}: {statistic}", "{compartment}: {marker} {statistic}"])
def test_read_cells_qupath_selects_compartment_and_statistic(write_table, name, tmp_path):
    path = write_table(make_qupath_table(name), "export.tsv", sep="\t")
    adata = cs.io.read_cells(path, compartment={"KI67": "cell"}, layers="cytoplasm", pixel_size=0.5)
    assert adata.to_df().iloc[0].to_dict() == {"DAPI": 121, "Ki67": 211}
    assert adata.var["compartment"].tolist() == ["nucleus", "cell"]
    assert adata.layers["cytoplasm"][0].tolist() == [131, 231]
    assert adata.obs["sample"].tolist() == ["a.tif", "b.tif"]
    assert adata.obs["Nucleus_Cell_area_ratio"].tolist() == [0.5, 0.25]
    assert adata.obsm["spatial"].tolist() == [[1.5, 3], [2, 4]]
    assert_same(round_trip(adata, tmp_path), adata)
    assert cs.io.read_cells(path, statistic="max").X[0].tolist() == [122, 222]


def test_read_cells_drops_annotations_and_totals(write_table):
    assert (
        cs.io.read_cells(write_table(make_qupath_table().assign(**{"Object type": ["Annotation", "Cell"]}))).n_obs == 1
    )
    total = pd.concat([MCMICRO, MCMICRO.sum().to_frame().T.assign(CellID="Total")])
    assert_same(cs.io.read_cells(write_table(total)), cs.io.read_cells(write_table(MCMICRO)))


def test_read_cells_joins_files_with_different_panels(write_table, tmp_path):
    other = MCMICRO.rename(columns={"KI67": "Ki-67"}).assign(PCNA=5, Region="edge").iloc[:, ::-1]
    paths = [write_table(MCMICRO, "a/cells.csv.gz"), write_table(other, "b/cells.csv")]
    with pytest.warns(UserWarning, match="PCNA"):
        adata = cs.io.read_cells(paths, pixel_size={"a_cells": 1, "b_cells": 2})
    assert list(adata.obs_names) == ["a_cells_1", "a_cells_2", "b_cells_1", "b_cells_2"]
    np.testing.assert_array_equal(adata.X[[0, 2]], [[900.5, 10, np.nan], [900.5, 10, 5]])
    assert adata.obsm["spatial"][:, 0].tolist() == [10, 30, 20, 60]
    assert_same(round_trip(adata, tmp_path), adata)


def test_read_cells_prefixes_repeated_image_names(write_table):
    adata = cs.io.read_cells(
        {"p1": write_table(make_qupath_table(), "1.csv"), "p2": write_table(make_qupath_table(), "2.csv")}
    )
    assert adata.obs["sample"].tolist() == ["p1_a.tif", "p1_b.tif", "p2_a.tif", "p2_b.tif"]


def test_read_cells_raises_on_ambiguous_input(write_table):
    windows = write_table(make_qupath_table(), "windows.csv", encoding="cp1252")
    assert cs.io.read_cells(windows, encoding="cp1252").uns["read_cells"]["unit"] == "µm"
    for paths, options, message in [
        (windows, {}, "cp1252"),
        (write_table(make_qupath_table().assign(**{"Object type": "Annotation"}), "empty.csv"), {}, "no cells"),
        (write_table(MCMICRO.drop(columns="X_centroid"), "flat.csv"), {}, "no coordinates"),
        (
            write_table(make_qupath_table(), "um.csv"),
            {"compartment": "membrane"},
            "only in 'cell', 'nucleus', 'cytoplasm'",
        ),
        (
            [write_table(make_qupath_table(), "um.csv"), write_table(make_qupath_table(unit="px"), "px.csv")],
            {},
            "Pass pixel_size",
        ),
        (write_table(MCMICRO), {"pixel_size": {"other": 1}}, "pixel_size of 'core'"),
        ([write_table(MCMICRO), write_table(MCMICRO)], {}, "listed twice"),
    ]:
        with pytest.raises(ValueError, match=message):
            cs.io.read_cells(paths, **options)


def test_read_cells_real_export_supports_mpi(reference, tmp_path):
    path = reference / "data/cycif_scimap_example.csv.gz"
    adata = cs.io.read_cells(path)
    np.testing.assert_allclose(adata.X, pd.read_csv(path).iloc[:, 1:49], rtol=1e-6)
    cs.pp.segmentation_qc(adata, min_solidity=0.7)
    assert adata.var["segmentation_qc_round"].tolist() == np.arange(1, 13).repeat(4).tolist()
    with pytest.warns(UserWarning, match="one population"):
        cs.pp.normalize_markers(adata)
    with pytest.warns(UserWarning, match="only 'KI67'|no cell can be arrested"):
        cs.tl.mpi(adata)
    table = adata.uns["mpi"]["table"]
    assert table["proliferative"].tolist() == table["ki67_positive"].tolist()
    assert_same(round_trip(adata, tmp_path), adata)


def make_row(columns):
    """Return one cell, in which the columns marked with =value have that value and all others 99."""
    pairs = [column.partition("=") for column in columns.split(",")]
    return pd.DataFrame([[value or 99 for _, _, value in pairs]], columns=[name for name, _, _ in pairs])


MCMICRO_XY, QUPATH_XY = "CellID,X_centroid=10,Y_centroid=20,", "Centroid X px=10,Centroid Y px=20,"
EXPORTS = {
    "mcmicro statistics": MCMICRO_XY + "DAPI=1,CD3=2,DAPI_median_intensity,CD3_intensity_max,CD3_gini_index",
    "mcmicro region properties": MCMICRO_XY + "DAPI=1,CD3=2,perimeter_crofton,bbox-0,moments_hu-0,num_pixels,UMAP_1",
    "mcmicro prefixes": MCMICRO_XY + "mean_DAPI=1,mean_CD3=2,median_DAPI,quantile75_CD3",
    "histocat": "CellId,Cell_255ONDAPI=1,Cell_255ONCD3=2,X_position=10,Y_position=20,Percent_Touching",
    "qupath clusters": QUPATH_XY + "Nucleus: DAPI: Mean=1,Nucleus: CD3: Mean=2,Cluster mean: Nucleus: CD3: Mean",
    "qupath intensity features": QUPATH_XY + "Nucleus: 0.50 µm per pixel: DAPI: Mean=1,"
    "ROI: 0.50 µm per pixel: DAPI: Mean,ROI: 0.50 µm per pixel: CD3: Mean=2",
    "halo": "Object Id,XMin=8,XMax=12,YMin=19,YMax=21,DAPI Positive Nucleus,DAPI Nucleus Intensity=1,"
    "DAPI Cytoplasm Intensity,CD3 Cell Intensity=2,Cell Area",
    "inform": "Cell X Position=10,Cell Y Position=20,Nucleus Area (pixels),Nucleus DAPI Mean (Counts)=1,"
    "Nucleus DAPI Std Dev (Counts),Entire Cell CD3 (Opal 520) Mean (Counts)=2",
    "cellprofiler": "ObjectNumber,Location_Center_X=10,Location_Center_Y=20,Intensity_MeanIntensity_DAPI=1,"
    "Intensity_MeanIntensityEdge_DAPI,Intensity_MaxIntensity_CD3,Intensity_MeanIntensity_CD3=2",
    "codex": "cell_id:cell_id,x:x=10,y:y=20,size:size,cyc001_ch001:DAPI=1,cyc001_ch002:CD3=2",
    "codex with descriptions": "X=10,Y=20,ClusterID,DAPI:Cyc_1_ch_1=1,CD3 - T cells:Cyc_2_ch_2=2,CD4+Ki67+",
    "steinbock": "Object,DAPI=1,CD3=2,area,centroid-0=20,centroid-1=10,axis_major_length",
}


@pytest.mark.parametrize("export", EXPORTS)
def test_read_cells_recognizes_format(write_table, export):
    adata = cs.io.read_cells(write_table(make_row(EXPORTS[export])))
    assert adata.to_df().iloc[0].to_dict() == {"DAPI": 1, "CD3": 2}
    assert (adata.obsm["spatial"].tolist(), adata.uns["read_cells"]["unit"]) == ([[10, 20]], "px")


def test_read_cells_keeps_markers_named_like_statistics_or_labels(write_table):
    adata = cs.io.read_cells(write_table(make_row(MCMICRO_XY + "ERK_total,Clusterin,cluster_1")))
    assert list(adata.var_names) == ["ERK_total", "Clusterin"]


def test_read_cells_uses_sample_column_and_unit_of_format(write_table):
    halo = make_row(EXPORTS["halo"] + r",Image Location=D:\scans\slide 1.tif")
    assert cs.io.read_cells(write_table(halo)).obs["sample"].tolist() == ["slide 1.tif"]
    inform = make_row(EXPORTS["inform"].replace("(pixels)", "(square microns)") + ",Sample Name=s.im3")
    adata = cs.io.read_cells(write_table(inform), pixel_size=0.5)
    assert (adata.obs["sample"].tolist(), adata.obsm["spatial"].tolist()) == (["s.im3"], [[10, 20]])


def test_read_cells_joins_mcmicro_masks_on_cell_id(write_table):
    cell_mask = MCMICRO.assign(KI67=[3, 4], Area=[70, 80]).iloc[::-1]
    masks = {"cell": cell_mask, "nuclei": MCMICRO, "cyto": cell_mask}
    paths = [write_table(masks[mask], f"{core}--unmicst_{mask}.csv") for core in "ab" for mask in masks]
    adata = cs.io.read_cells(paths, layers="cytoplasm")
    assert adata.to_df()["KI67"].to_dict() == {"a_1": 10, "a_2": 20.25, "b_1": 10, "b_2": 20.25}
    assert adata.layers["cytoplasm"][:, 1].tolist() == [3, 4, 3, 4]
    assert adata.obs[["Area", "Area_cell"]].iloc[0].tolist() == [50, 70]
    assert cs.io.read_cells(paths, compartment={"KI67": "cell"}).X[:2].tolist() == [[900.5, 3], [800, 4]]
    # scimap's gate files name a sample after its file.
    assert list(cs.io.read_cells(paths[0], compartment="cell").obs["sample"].cat.categories) == ["a--unmicst_cell"]
    with pytest.raises(ValueError, match="both measure the cell"):
        cs.io.read_cells([*paths, write_table(cell_mask, "a--unmicst_cellRing.csv")])


def test_read_cells_joins_steinbock_region_properties(write_table):
    intensities = write_table(pd.DataFrame({"Object": [1, 2], "CD3": [0.5, 1.5]}), "intensities/roi.csv")
    with pytest.raises(ValueError, match="regionprops"):
        cs.io.read_cells(intensities)
    table = pd.DataFrame({"Object": [2, 1], "area": [9, 8], "centroid-0": [4, 2], "centroid-1": [3, 1]})
    regions = write_table(table, "regionprops/roi.csv")
    adata = cs.io.read_cells(intensities)
    assert adata.to_df()["CD3"].to_dict() == {"roi_1": 0.5, "roi_2": 1.5}
    assert (adata.obsm["spatial"].tolist(), adata.obs["area"].tolist()) == ([[1, 2], [3, 4]], [8, 9])
    assert_same(cs.io.read_cells([intensities, regions]), adata)


@pytest.mark.parametrize("other_name", ["Nucleus: KI67 mean", "Ki67: Nucleus: Mean"])
def test_read_cells_merges_spellings_and_units_of_images(write_table, other_name):
    first = make_row("Image=a,Centroid X µm=1,Centroid Y µm=2,Nucleus: Ki67 mean=5")
    second = make_row(f"Image=b,{QUPATH_XY}{other_name}=6")
    adata = cs.io.read_cells(write_table(pd.concat([first, second])), pixel_size=0.5)
    assert adata.to_df().to_dict("list") == {"Ki67": [5, 6]}
    assert adata.obsm["spatial"].tolist() == [[1, 2], [5, 10]]


def test_read_cells_keeps_group_labels_that_differ_only_as_text(write_table):
    adata = cs.io.read_cells(write_table(MCMICRO.assign(sample_id=["A", "B"], patient=["1.1", "1.10"], core=[7, 8])))
    assert adata.obs[["sample", "patient", "core"]].to_numpy().tolist() == [["A", "1.1", 7], ["B", "1.10", 8]]


def test_read_cells_drops_subcellular_detections(write_table):
    table = make_qupath_table().assign(Classification=["Subcellular spot: CD45 object", None])
    assert list(cs.io.read_cells(write_table(table)).obs_names) == ["b.tif_y"]


def test_read_cells_unknown_format_requires_column_names(write_table):
    path = write_table(make_row("slide=s1,east_um=10,north_um=20,score,CD3=2"))
    with pytest.raises(ValueError, match=r"coordinates=.*'east_um'"):
        cs.io.read_cells(path)
    with pytest.raises(ValueError, match=r"markers=\. Candidates: 'score', 'CD3'"):
        cs.io.read_cells(path, coordinates=("east_um", "north_um"))
    adata = cs.io.read_cells(path, coordinates=("east_um", "north_um"), markers=["cd3"], samples="slide")
    assert (adata.to_df().to_dict(), adata.uns["read_cells"]["unit"]) == ({"CD3": {"s1_1": 2}}, "µm")
    assert adata.obs.to_dict("list") == {"sample": ["s1"], "score": [99]}
    with pytest.raises(ValueError, match=r"Candidates: 'Nucleus..Area'"):
        cs.io.read_cells(write_table(make_row("Centroid.X.µm,Centroid.Y.µm,Nucleus..Area,Nucleus..DAPI.mean")))
    lower_case = write_table(MCMICRO.rename(columns=str.lower))
    assert list(cs.io.read_cells(lower_case, format="mcmicro").var_names) == ["dna_1", "ki67"]


def test_read_cells_obs_names_pass_spatialdata_validation(write_table):
    models = pytest.importorskip("spatialdata.models")
    adata = cs.io.read_cells(write_table(make_qupath_table().assign(**{"CD4+": 1, "CD4-": 0, "CD4": 2, "cd4": 3})))
    assert list(adata.obs)[-6:] == ["Nucleus_Area_µm_2", "Nucleus_Cell_area_ratio", "CD4pos", "CD4-", "CD4", "cd4_2"]
    models.TableModel.parse(adata)


def test_read_cells_real_exports_match_expected(reference):
    directory = reference / "validation/imaging/exports"
    for name, expected in json.loads((directory / "expected.json").read_text()).items():
        if expected["kind"] == "cells":
            adata = cs.io.read_cells(directory / name)
            assert (adata.n_obs, list(adata.var_names)) == (expected["cell_count"], expected["markers"])
            assert list(adata.obs["sample"].cat.categories) == expected["samples"]
            assert adata.obsm["spatial"][0].tolist() == pytest.approx(expected["first_coordinate"])
