import numpy as np
import pytest

import cytostate as cs
from cytostate._data.container import Container
from cytostate._results.components import get_program_scope
from fits import METHODS, get_fitted_data, make_unfitted_data
from helpers import assert_same, round_trip


@pytest.fixture(scope="module")
def _deconvolved():
    bulk, cells = cs.datasets.bulk_mixtures(n_samples=30, n_genes=400, n_types=5)
    cs.tl.xdec(bulk, reference=cells, reference_key="cell_type", mask_obs=np.arange(30) > 0)
    cs.tl.assign(bulk, "xdec")
    return bulk


@pytest.fixture
def bulk(_deconvolved):
    return _deconvolved.copy()


def test_merge_components_sums_weights_and_averages_loadings(bulk):
    cs.tl.merge_components(bulk, "xdec", {"T/NK": ["Type_4", "Type_2"]}, key_added="merged")
    original, merged = cs.get.weights(bulk, "xdec"), cs.get.weights(bulk, "merged")
    assert list(merged) == ["Type_1", "T/NK", "Type_3", "Type_5"]
    np.testing.assert_allclose(merged["T/NK"], original["Type_2"] + original["Type_4"], atol=1e-6)
    mean_sample = bulk.varm["xdec"] @ original.mean().to_numpy()
    np.testing.assert_allclose(bulk.varm["merged"] @ merged.mean().to_numpy(), mean_sample, rtol=1e-4, atol=1e-3)
    expected_lower = bulk.obsm["xdec_lower"][:, [1, 3]].sum(axis=1)
    np.testing.assert_allclose(bulk.obsm["merged_lower"][:, 1], expected_lower, atol=1e-6)
    assert ((bulk.obs["merged"] == "T/NK") == (merged["T/NK"] > 0.5).reindex(bulk.obs_names, fill_value=False)).all()
    assert bulk.obs["merged"].iloc[0] == "excluded"


def test_merge_components_drop_rescales_proportions_and_bounds(bulk):
    cs.tl.merge_components(bulk, "xdec", drop="Type_1")
    retained = bulk.obsm["X_xdec"][1:, 1:]
    weights = bulk.obsm["X_xdec_merge_components"][1:]
    np.testing.assert_allclose(weights, retained / retained.sum(axis=1, keepdims=True), atol=1e-6)
    assert (bulk.obsm["xdec_merge_components_lower"][1:] <= weights).all()
    assert (bulk.obsm["xdec_merge_components_upper"][1:] >= weights).all()


@pytest.mark.parametrize("method", METHODS)
def test_merge_components_projection_matches_merged_projection(method, tmp_path):
    data, query = get_fitted_data(method), make_unfitted_data(method)[:20].copy()
    names = list(cs.get.weights(data, method))
    cs.tl.merge_components(data, method, {"first": names[:2]}, key_added="once")
    cs.tl.merge_components(data, "once", drop=names[-1], key_added="twice")
    saved = round_trip(data, tmp_path)
    assert_same(saved, data)
    cs.tl.project(query, saved, "twice")
    cs.tl.project(query, saved, method)
    cs.tl.merge_components(query, method, {"first": names[:2]}, drop=names[-1], key_added="expected")
    np.testing.assert_allclose(query.obsm["X_twice"], query.obsm["X_expected"], atol=1e-4)
    assert list(cs.get.top_genes(query, "twice")) == ["first", *names[2:-1]]


def test_merge_components_sums_topics_as_proportions():
    cells = get_fitted_data("titan")
    cs.tl.merge_components(cells, "titan", {"first": [0, 1]}, key_added="merged")
    theta = cells.obsm["merged_theta"]
    np.testing.assert_allclose(theta[:, 0], cells.obsm["titan_theta"][:, :2].sum(axis=1), atol=1e-6)
    expected = (theta - theta.mean(axis=1, keepdims=True)) / theta.std(axis=1, ddof=1, keepdims=True)
    np.testing.assert_allclose(cells.obsm["X_merged"], expected, atol=1e-4)


def test_merge_components_keeps_program_scopes():
    cells = make_unfitted_data("gmdf")
    cells.obs["is_b_cell"] = cells.obs["cell_type"].str.contains("B|Mono").map({True: "yes", False: "no"})
    cs.tl.gmdf(cells, "is_b_cell", n_shared=2, n_specific=1, n_runs=3, n_top_genes=200)
    n_programs = len(cells.uns["gmdf"]["names"])
    cs.tl.merge_components(cells, "gmdf", {"first": [0, 1]}, key_added="merged")
    expected = [get_program_scope(Container(cells), "gmdf", i)[0] for i in range(n_programs)]
    actual = [get_program_scope(Container(cells), "merged", i)[0] for i in range(n_programs - 1)]
    assert not np.all(expected[2:])
    np.testing.assert_array_equal(actual, [expected[0] | expected[1], *expected[2:]])


@pytest.mark.parametrize(
    ("message", "groups", "drop"),
    [
        ("Did you mean", {"a": ["Type1"]}, None),
        ("more than once", {"a": ["Type_1", "Type_2"]}, "Type_2"),
        ("'Type_3' are taken", {"Type_3": ["Type_1", "Type_2"]}, None),
        ("no components", {"a": []}, None),
        ("leave 1", {"a": [0, 1, 2]}, [3, 4]),
        ("must map", ["Type_1", "Type_2"], None),
    ],
)
def test_merge_components_raises_on_invalid_groups_without_writing(bulk, message, groups, drop):
    before = bulk.copy()
    with pytest.raises((ValueError, KeyError, TypeError), match=message):
        cs.tl.merge_components(bulk, "xdec", groups, drop=drop)
    assert_same(bulk, before)
