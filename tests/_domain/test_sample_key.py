import anndata as ad
import numpy as np
import pandas as pd
import pytest

import cytostate as cs

SLIDES = np.repeat(["1.1", "1.10"], 200)


def make_slides(uns=None, **columns):
    """Simulate two slides with mirrored halves, so that an overlay puts stroma next to every tumour cell."""
    points = np.random.default_rng(0).random((400, 2)) * 1000
    labels = np.where((points[:, 0] < 500) == (SLIDES == "1.1"), "tumour", "stroma")
    obs = pd.DataFrame({"label": labels, **columns}).rename(index=str)
    return ad.AnnData(obs=obs, obsm={"spatial": points}, uns=uns)


def compute_distances(data, **options):
    return cs.tl.distance_to(data, "label", "stroma", key_added="distance", copy=True, **options).obs["distance"]


@pytest.mark.parametrize(
    "arguments",
    [
        {"sample": SLIDES},
        {"library_id": SLIDES},
        {"imageid": SLIDES},
        {"sample_id": SLIDES},
        {"ImageID": np.repeat([7, 3], 200)},
        {"sample": "one file", "library_id": SLIDES},
        {"sample": SLIDES, "imageid": np.repeat([7, 3], 200)},
        {"element": SLIDES, "uns": {"spatialdata_attrs": {"region_key": "element"}}},
        {"batch": SLIDES, "uns": {"spatial": {"1.1": {}, "1.10": {}}}},
    ],
)
def test_spatial_tools_separate_samples_by_conventional_column(arguments):
    expected = compute_distances(make_slides(slide=SLIDES), sample_key="slide")
    assert expected.mean() > 3 * compute_distances(make_slides()).mean()
    pd.testing.assert_series_equal(compute_distances(make_slides(**arguments)), expected)


@pytest.mark.parametrize(
    "arguments",
    [
        {"sample": np.arange(400) % 2, "library_id": SLIDES},
        {"sample": SLIDES, "imageid": np.arange(400) // 100},
        {"sample": np.where(SLIDES == "1.1", "a", None), "imageid": np.arange(400) // 300},
        {"uns": {"spatial": {"1.1": {}, "1.10": {}}}},
    ],
)
def test_spatial_tools_raise_on_ambiguous_samples(arguments):
    data = make_slides(**arguments)
    with pytest.raises(ValueError, match="sample_key"):
        compute_distances(data)
    data.obs["slide"] = SLIDES
    assert compute_distances(data, sample_key="slide").equals(compute_distances(make_slides(sample=SLIDES)))


def test_spatial_tools_accept_one_library_with_metadata():
    data = make_slides({"spatial": {"is_single": True, "slide": {}}})
    assert compute_distances(data).equals(compute_distances(make_slides()))
