from dataclasses import dataclass

import anndata as ad
import numpy as np
import pandas as pd
import pytest

import cytostate as cs
from cytostate._data.container import Container
from cytostate._results.components import Components, build_component_fields
from cytostate._results.serialization import deserialize_dataclass, serialize_params
from cytostate._results.store import Fields, Writer, read_result
from helpers import assert_same, round_trip


def store_components(data, seed=0, k=3):
    container, rng = Container(data), np.random.default_rng(seed)
    mask = np.arange(data.n_obs) > 4
    loadings = rng.random((10, k))
    weights = rng.dirichlet(np.ones(k), mask.sum())
    names = [f"T/NK {i}" for i in range(k)]
    result = Components(names, "simplex", weights, mask, data.var_names[:10].to_numpy(), loadings, loadings, {})
    Writer(container, "fit", "test").write(build_component_fields(container, "fit", result), {})


@dataclass(frozen=True)
class Inner:
    names: list[str]
    width: int


@dataclass(frozen=True)
class Outer:
    inner: Inner | None
    absent: Inner | None


def test_deserialize_dataclass_raises_on_missing_field():
    with pytest.raises(ValueError, match="Inner lacks the fields 'width'"):
        deserialize_dataclass(Outer, {"inner": {"names": ["a"]}, "absent": None})


@pytest.mark.parametrize("suffix", ["h5ad", "zarr"])
def test_writer_output_survives_round_trip(pbmc, tmp_path, suffix):
    store_components(pbmc)
    table = pd.DataFrame({"label": ["T/NK", None], "number": pd.Categorical([1, 2]), "text": ["a", "b"]})
    model = Outer(Inner(["a", "b"], 3), None)
    params = serialize_params({"sets": {"a/b": {"x"}}, "rng": np.random.default_rng(), "ks": (1, 2), "mask": [True]})
    Writer(Container(pbmc), "x", "test").write(Fields(uns={"t": table, "none": table[:0], "model": model}), params)
    restored = round_trip(pbmc, tmp_path, suffix)
    assert_same(restored, pbmc)
    assert deserialize_dataclass(Outer, restored.uns["x"]["model"]) == model
    assert_same(cs.get.top_genes(restored[:, 5:], "fit"), cs.get.top_genes(pbmc, "fit"))
    assert cs.get.weights(restored, "fit").isna().all(axis=1).sum() == 5


def test_writer_on_rerun_removes_previous_result_and_descendants(pbmc):
    store_components(pbmc)
    Writer(Container(pbmc), "child", "tool", parents="fit").write(Fields(obs={"child": np.ones(700)}), {})
    store_components(pbmc, k=4)
    assert pbmc.obsm["X_fit"].shape[1] == 4
    assert "child" not in pbmc.uns
    assert "child" not in pbmc.obs


def test_writer_raises_on_conflict_with_user_field(pbmc):
    pbmc.obsm["X_fit"] = np.ones((700, 2))
    before = pbmc.copy()
    with pytest.raises(ValueError, match="key_added"):
        store_components(pbmc)
    assert_same(pbmc, before)


def test_writer_on_view_leaves_parent_unchanged(pbmc):
    store_components(pbmc)
    before, view = pbmc.copy(), pbmc[:100]
    store_components(view, k=2)
    assert_same(pbmc, before)
    assert cs.get.weights(view, "fit").shape == (100, 2)


@pytest.mark.parametrize("uns_merge", [None, "first", "same"])
def test_concatenated_fits_raise_until_refitted(pbmc, uns_merge):
    parts = [pbmc[:300].copy(), pbmc[300:].copy()]
    for seed, part in enumerate(parts):
        store_components(part, seed)
    joined = ad.concat(parts, uns_merge=uns_merge)
    with pytest.raises((KeyError, ValueError), match=r"[Ff]it again"):
        cs.get.weights(joined, "fit")
    store_components(joined)
    assert len(cs.get.weights(joined, "fit")) == 700


def test_read_result_raises_after_other_observations_are_added(pbmc):
    part = pbmc[:300].copy()
    Writer(Container(part), "x", "test").write(Fields(uns={"n": 300}), {})
    assert read_result(Container(part[:100]), "x")["n"] == 300
    other = pbmc[300:600].copy()
    other.obs_names = part.obs_names
    Writer(Container(other), "x", "test").write(Fields(uns={"n": 301}), {})
    for second in (pbmc[300:], other):
        joined = ad.concat([part, second], uns_merge="first", join="outer", index_unique="-")
        assert read_result(Container(joined[:300]), "x")["n"] == 300
        for cells in (joined, joined[300:600], joined[::3]):
            with pytest.raises(ValueError, match="stale"):
                read_result(Container(cells), "x")


def test_read_result_raises_on_tables_of_separate_parts_of_one_fit(pbmc):
    store_components(pbmc)
    parts = [pbmc[:300].copy(), pbmc[300:].copy()]
    for data in (pbmc, *parts):
        Writer(Container(data), "x", "test", parents="fit").write(Fields(uns={"n": data.n_obs}), {})
    assert read_result(Container(pbmc[:9]), "x")["n"] == 700
    with pytest.raises(ValueError, match="stale"):
        read_result(Container(ad.concat(parts, uns_merge="first")[300:500]), "x")


def test_writer_raises_if_it_would_replace_an_ancestor_of_its_input(pbmc):
    store_components(pbmc)
    Writer(Container(pbmc), "child", "tool", parents="fit").write(Fields(), {})
    with pytest.raises(ValueError, match="would replace"):
        Writer(Container(pbmc), "fit", "test", parents="child")


def test_writer_raises_on_conflict_with_other_result(pbmc):
    store_components(pbmc)
    with pytest.raises(ValueError, match="key_added"):
        Writer(Container(pbmc), "fit_score", "test", output_fields=["varm/fit_score"])


def test_get_groups_returns_observed_combinations():
    obs = pd.DataFrame({"a": pd.Categorical(["y", "x", None, "y"], ["y", "z", "x"]), "b": [2, 1, 1, 1]}, list("pqrs"))
    container = Container(ad.AnnData(obs=obs))
    groups = container.get_groups(["a", "b"], missing=True)
    assert (groups.labels, groups.codes.tolist()) == (["y, 1", "y, 2", "x, 1"], [1, 2, -1, 0])
    assert [members.tolist() for members in groups.get_member_indices()] == [[3], [0], [1]]
    assert container.get_groups(None).labels == ["all"]
    with pytest.raises(ValueError, match="missing for 1 "):
        container.get_groups("a")
