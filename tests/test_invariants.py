"""Property tests: proportions sum to 1, and results depend on neither row order nor a round trip through a file."""

import tempfile
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import cytostate as cs
from calls import CALLS, prepare_input
from helpers import assert_same, few_examples, round_trip, to_dense

five_examples = settings(few_examples, max_examples=5)
seeds = st.integers(2, 2**32 - 1)


@pytest.mark.parametrize(
    ("name", "field"),
    [
        ("aanet", "X_aanet"),
        ("xdec", "X_xdec"),
        ("xdec_reference_free", "X_xdec"),
        ("titan", "titan_theta"),
        ("map_spots", "X_type"),
        ("project_aanet", "X_aanet"),
        ("project_xdec", "X_xdec"),
        ("smooth_labels", "X_type_smooth_labels"),
    ],
)
@five_examples
@given(seeds)
def test_proportions_sum_to_one(name, field, seed):
    proportions = CALLS[name](prepare_input(name, seed), copy=True).obsm[field]
    assert proportions.min() >= 0
    np.testing.assert_allclose(proportions.sum(axis=1), 1, atol=1e-5)


@pytest.mark.parametrize(
    ("name", "attribute", "field"),
    [
        ("clr", "layers", "clr"),
        ("normalize_markers", "layers", "markers_normalized"),
        ("lineage", "obs", "lineage"),
        ("mpi", "obsm", "X_mpi"),
        ("ccd_cmd", "obs", "ccd_cmd_distance"),
        ("overall_expression", "obsm", "X_overall_expression"),
        ("decouple", "obs", "decouple"),
        ("from_loadings", "obsm", "X_from_loadings"),
        ("map_spots", "obsm", "X_type"),
        ("distance_to", "obs", "near"),
        ("smooth_labels", "obsm", "X_type_smooth_labels"),
        *((f"project_{method}", "obsm", f"X_{method}") for method in ("aanet", "xdec", "titan", "gmdf")),
    ],
)
@five_examples
@given(seeds)
def test_result_is_equivariant_to_obs_and_var_order(name, attribute, field, seed):
    data, rng = prepare_input(name, seed), np.random.default_rng(seed)
    order = rng.permutation(data.n_obs), rng.permutation(data.n_vars)
    first, second = CALLS[name](data[order].copy(), copy=True), CALLS[name](data, copy=True)[order]
    assert_same(
        to_dense(getattr(first, attribute)[field]), to_dense(getattr(second, attribute)[field]), rtol=1e-3, atol=1e-4
    )


@pytest.mark.parametrize("method", ["aanet", "xdec", "titan", "gmdf"])
@settings(few_examples, max_examples=2)
@given(seeds, st.sampled_from(["h5ad", "zarr"]))
def test_project_from_reloaded_model_is_unchanged(method, seed, suffix):
    model = CALLS[method](prepare_input(method, seed), copy=True)
    with tempfile.TemporaryDirectory() as directory:
        reloaded = round_trip(model, Path(directory), suffix)
    assert_same(reloaded, model)
    assert_same(*(cs.tl.project(prepare_input(method), source, method, copy=True) for source in (reloaded, model)))
