import json

import anndata as ad
import numpy as np
import pandas as pd
import pytest

import cytostate as cs
from helpers import assert_same, round_trip

CORNERS = ["basal", "her2", "luminal"]
EPITHELIAL = [*CORNERS, "epi_normal", "epi_other"]


def make_samples(rows):
    return ad.AnnData(obs=pd.DataFrame(rows, index=[*CORNERS, "normal", "stroma"]).T)


def test_simplex_map_filters_samples_and_stores_coordinates(tmp_path):
    data = make_samples(
        {
            "plain": [0.6, 0.2, 0, 0, 0.2],
            "stromal": [0.3, 0.1, 0.1, 0.1, 0.4],
            "normal": [0.02, 0.02, 0.02, 0.9, 0.04],
            "mostly normal": [0, 0.1, 0.2, 0.7, 0],
            "unknown": [np.nan] * 5,
        }
    )
    cs.tl.simplex_map(data, "x", CORNERS, compartment=["normal"], proportions=list(data.obs), key_added="map")
    assert data.obs["map"].tolist() == ["basal", "excluded", "excluded", "luminal", "excluded"]
    assert data.obs["map_dominant"].tolist() == ["basal", "excluded", "normal", "normal", "excluded"]
    np.testing.assert_allclose(data.obsm["X_map"][[0, 3]], [[0.75, 0.25, 0], [0, 1 / 3, 2 / 3]], rtol=1e-6)
    assert np.isnan(data.obsm["X_map"][[1, 2, 4]]).all()
    assert_same(round_trip(data, tmp_path), data)


def test_closest_models_ignores_corner_order():
    tumours = make_samples({"t": [0.5, 0, 0, 0, 0.5]})
    lines = make_samples({"far": [0, 1, 0, 0, 0], "near": [0.8, 0, 0.2, 0, 0], "off": [0, 0, 0, 1, 0]})
    cs.tl.simplex_map(tumours, "xdec", CORNERS, proportions=CORNERS)
    cs.tl.simplex_map(lines, "xdec", CORNERS[::-1], proportions=CORNERS)
    table = cs.tl.closest_models(tumours, lines)
    assert table["model"].tolist() == ["near", "far"]
    np.testing.assert_allclose(table["distance"], [0.2, 1], rtol=1e-6)


def test_closest_models_raises_on_different_fits():
    bulk, cells = cs.datasets.bulk_mixtures(n_samples=30, n_genes=200)
    first, second = bulk[:15].copy(), bulk[15:].copy()
    for part in (first, second):
        cs.tl.xdec(part, reference=cells, reference_key="cell_type", n_bootstrap=0)
        cs.tl.simplex_map(part, "xdec", ["Type_1", "Type_2"])
    with pytest.raises(ValueError, match="different fits"):
        cs.tl.closest_models(first, second)
    projected = cs.tl.project(bulk, first, "xdec", copy=True)
    cs.tl.simplex_map(projected, "xdec", ["Type_1", "Type_2"])
    nearest = cs.tl.closest_models(first, projected, n=1)
    assert nearest["model"].tolist() == nearest["sample"].tolist()


@pytest.mark.parametrize(
    ("message", "corners"),
    [("two or more", ["basal", "basal"]), ("Did you mean", ["basal", "Her2"]), ("No sample", CORNERS)],
)
def test_simplex_map_raises_on_invalid_input_without_writing(message, corners):
    data = make_samples({"a": [0, 0, 1e-17, 0, 1]})
    before = data.copy()
    with pytest.raises((ValueError, KeyError), match=message):
        cs.tl.simplex_map(data, "xdec", corners, proportions=CORNERS, min_corners=0)
    assert_same(data, before)


def test_simplex_map_reproduces_published_counts(reference):
    expected = json.loads((reference / "expected/xdec/downstream.json").read_text())
    tcga, pdx = (
        ad.AnnData(obs=pd.read_csv(reference / "data" / name, index_col="sample"))
        for name in ("xdec_tcga_published.csv.gz", "xdec_pdx_published.csv")
    )
    options = {"compartment": EPITHELIAL, "proportions": EPITHELIAL, "key_added": "map"}
    cs.tl.simplex_map(pdx, "xdec", CORNERS, **options)
    assert pdx.obs.query("map != 'excluded'")["cohort"].value_counts().to_dict() == expected["pdx_passing_map_filter"]
    cs.tl.simplex_map(tcga, "xdec", CORNERS, **options)
    assert tcga.uns["map"]["n_mapped"] == expected["tcga_passing_map_filter"]
    called = tcga.obs["pam50"].notna()
    cs.tl.simplex_map(tcga, "xdec", CORNERS, **options, min_compartment=0, mask_obs=called)
    assert (
        tcga.obs["map_dominant"][called].astype(str).value_counts().to_dict() == expected["largest_epithelial_counts"]
    )
