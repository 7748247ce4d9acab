"""Every function of pp, tl and get on each input variant: the expected result or an error, and no data loss.

`call_and_capture` asserts that any error is a `CytostateError` and leaves the object unchanged.
"""

import inspect
import re
from functools import cache
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

import cytostate as cs
import input_variants as variants
from calls import CALLS, simulate_input
from cytostate._methods.archetypes import fit as archetypes_fit
from helpers import round_trip
from outcomes import call_and_capture, find_differences, flatten_values

pytestmark = pytest.mark.filterwarnings("ignore:.* names are not unique")

VARIANTS = {
    None: lambda data: data,
    **variants.STORAGE_VARIANTS,
    **variants.NAME_VARIANTS,
    **variants.DEGENERATE_INPUTS,
    **variants.SCALE_VARIANTS,
    **variants.FEATURE_VARIANTS,
}
# These read per-cell values only, so separately prepared objects can be concatenated.
PER_CELL = ["normalize_markers", "lineage", "mpi", "ccd_cmd", "dremi"]
OTHER_REFITS = [
    "clr",
    "segmentation_qc",
    "normalize_markers",
    "lineage",
    "mpi",
    "smooth_labels",
    "distance_to",
    "ripley",
]
# These look up a feature or layer by name, which fails before any provenance check once concat has dropped `.uns`.
LOOKUP_BY_NAME = ["titan_of_clr"]
# Variants that change the meaning of a call: integers are numeric covariates, and renamed contexts are new contexts.
OTHER_MEANING = {
    "integer labels": {"associate", "as_anndata", "project_gmdf"},
    "integer categories": {"project_gmdf"},
    "labels with a slash": {"project_gmdf"},
}
EXPECTED_OUTCOMES = pd.read_csv(
    Path(__file__).parent / "data" / "degenerate_outcomes.txt", sep=r"\s+", comment="#", index_col=0, na_filter=False
)
# Where all calls reject an input for the same reason, the message must name that reason.
ERROR_PATTERNS = {"no_label": "missing", "NaN": "NaN", "log": "log", "scaled": "negative"}


@pytest.fixture(autouse=True)
def _short_network_training(monkeypatch):
    """These tests compare runs with each other, which needs no converged network."""
    monkeypatch.setattr(archetypes_fit, "_N_STEPS", 60)
    monkeypatch.setattr(archetypes_fit, "_TRIAL_STEPS", 20)


def for_calls(names):
    return pytest.mark.parametrize("name", list(names))


def has_parameter(name, argument):
    return argument in inspect.signature(CALLS[name].target).parameters


def get_symbol_options(name):
    return {"gene_symbols": "symbol"} if has_parameter(name, "gene_symbols") else {}


@cache
def _prepare_cached(kind, after, variant, seed):
    if not after:
        return VARIANTS[variant](simulate_input(kind, seed).copy())
    if (data := _prepare_cached(kind, after[:-1], variant, seed)) is None:
        return None
    data, options = data.copy(), get_symbol_options(after[-1]) if variant == "Ensembl" else {}
    return None if call_and_capture(CALLS[after[-1]], data, **options).values is None else data


def prepare_variant(name, variant=None, seed=0):
    """Return the input variant after the prerequisite calls. If those reject it, apply the variant after them."""
    data = _prepare_cached(CALLS[name].kind, CALLS[name].after, variant, seed)
    return VARIANTS[variant](prepare_variant(name)) if data is None else data.copy()


@cache
def get_baseline_outcome(name):
    outcome = call_and_capture(CALLS[name], prepare_variant(name))
    assert outcome.values, outcome.message
    assert not outcome.message
    return outcome


def assert_same_values(outcome, expected):
    assert outcome.values, outcome.message
    assert not find_differences(outcome.values, expected.values, rtol=1e-3)


def assert_same_numbers(outcome, expected):
    """Names may be part of the paths, and labels may have become numbers."""
    assert outcome.values, outcome.message
    arrays = [
        array
        for path, array in outcome.numeric_values.items()
        if path in expected.numeric_values or path not in expected.values
    ]
    assert not find_differences(
        dict(zip(expected.numeric_values, arrays, strict=True)), expected.numeric_values, rtol=1e-3
    )


def assert_no_new_nans(name, outcome):
    assert outcome.values, outcome.message
    assert outcome.nonfinite_paths <= get_baseline_outcome(name).nonfinite_paths


def test_calls_cover_every_public_function():
    members = {
        f"{m}.{name}": getattr(getattr(cs, m), name) for m in ("pp", "tl", "get") for name in getattr(cs, m).__all__
    }
    # split_species needs two genomes and returns a MuData; tl/spatial/test_microenvironment.py covers it.
    covered = {"pp.split_species", *(call.function for call in CALLS.values())}
    assert {name for name, f in members.items() if inspect.isfunction(f)} == covered


@for_calls(CALLS)
@pytest.mark.parametrize("variant", variants.STORAGE_VARIANTS)
def test_result_is_independent_of_storage(name, variant):
    assert_same_values(
        call_and_capture(CALLS[name], VARIANTS[variant](prepare_variant(name))), get_baseline_outcome(name)
    )


@for_calls(CALLS)
def test_input_and_result_survive_round_trip(name, tmp_path):
    data = round_trip(prepare_variant(name), tmp_path)
    assert_same_values(call_and_capture(CALLS[name], data), get_baseline_outcome(name))
    assert not find_differences(flatten_values(round_trip(data, tmp_path)), flatten_values(data))


@pytest.mark.parametrize(
    ("variant", "name"),
    [(f, name) for f in variants.NAME_VARIANTS for name in CALLS if name not in OTHER_MEANING.get(f, ())],
)
def test_numbers_are_independent_of_names(name, variant):
    assert_same_numbers(call_and_capture(CALLS[name], prepare_variant(name, variant)), get_baseline_outcome(name))


@for_calls(name for name in CALLS if CALLS[name].kind in ("cells", "bulk"))
def test_ensembl_ids_match_through_gene_symbols(name):
    outcome = call_and_capture(CALLS[name], prepare_variant(name, "Ensembl"), **get_symbol_options(name))
    if outcome.values is not None or get_symbol_options(name):
        assert_same_numbers(outcome, get_baseline_outcome(name))


@for_calls(name for name in CALLS if not CALLS[name].after and CALLS[name].kind != "peaks")
def test_duplicate_gene_names_are_reported_or_ignored(name):
    data = prepare_variant(name, "dup_gene")
    # With a mask, a model's genes are no longer all of the object's, and must be found among them.
    options = (
        {"mask_var": np.arange(data.n_vars) != 30}
        if has_parameter(name, "mask_var") and name != "aanet_of_embedding"
        else {}
    )
    outcome = call_and_capture(CALLS[name], data, **options)
    if outcome.message:
        assert "unique" in outcome.message
    else:
        assert_same_numbers(outcome, call_and_capture(CALLS[name], prepare_variant(name), **options))


def test_degenerate_outcomes_cover_every_call_and_input():
    assert set(EXPECTED_OUTCOMES.index) == set(CALLS)
    assert set(EXPECTED_OUTCOMES.columns) == {*variants.DEGENERATE_INPUTS, "log", "scaled"}


@pytest.mark.parametrize(
    ("name", "variant", "expected"),
    [
        (name, variant, value)
        for name, row in EXPECTED_OUTCOMES.iterrows()
        for variant, value in row.items()
        if value != "-"
    ],
)
def test_degenerate_input_gives_expected_outcome(name, variant, expected):
    outcome = call_and_capture(CALLS[name], prepare_variant(name, variant))
    if outcome.values is None:
        actual = "error"
        assert re.search(ERROR_PATTERNS.get(variant, ""), outcome.message)
    elif outcome.message:
        actual = "warn"
    else:
        actual = "nan" if outcome.nonfinite_paths - get_baseline_outcome(name).nonfinite_paths else "ok"
    assert actual == expected, outcome.message
    if expected == "nan":
        assert set(outcome.numeric_values) - outcome.nonfinite_paths


@for_calls(CALLS)
def test_fractional_counts_are_accepted(name):
    outcome = call_and_capture(CALLS[name], prepare_variant(name, "fractional"))
    assert_no_new_nans(name, outcome)


@for_calls(["clr", "magic", "pseudobulk", "aanet", "xdec", "gmdf", "top_peaks", "nearest_genes", "project_titan"])
def test_130k_features_are_accepted(name):
    outcome = call_and_capture(CALLS[name], prepare_variant(name, "130,000 features"))
    assert outcome.values, outcome.message
    if name != "nearest_genes":  # the added peaks lie on a chromosome without genes
        assert_no_new_nans(name, outcome)


@for_calls(name for name in CALLS if CALLS[name].after)
def test_reordered_subset_keeps_result_valid(name):
    data = prepare_variant(name)
    outcome = call_and_capture(CALLS[name], data[:1:-1, -2::-1].copy())
    assert_no_new_nans(name, outcome)


@for_calls(name for name in CALLS if CALLS[name].after)
@pytest.mark.parametrize("uns_merge", [None, "first", "same"])
def test_concatenated_results_of_separate_runs_raise(name, uns_merge):
    outcome = call_and_capture(
        CALLS[name], variants.concatenate_parts([prepare_variant(name), prepare_variant(name, seed=2)], uns_merge)
    )
    if name in PER_CELL:
        assert outcome.values, outcome.message
    else:
        assert outcome.values is None
        is_name_lost = uns_merge is None and name in LOOKUP_BY_NAME
        assert re.search("is not in|log" if is_name_lost else "stale|concat", outcome.message)


@for_calls(
    ["magic", "aanet", "xdec", "titan", "gmdf", "overall_expression", "meta_programs", "project_titan", *OTHER_REFITS]
)
@pytest.mark.parametrize("uns_merge", [None, "first", "same"])
def test_refit_after_concat_matches_fresh_fit(name, uns_merge):
    parts = [CALLS[name](prepare_variant(name, seed=seed), copy=True) for seed in (0, 2)]
    fresh = call_and_capture(
        CALLS[name], variants.concatenate_parts([prepare_variant(name, seed=seed) for seed in (0, 2)], uns_merge)
    )
    assert_same_values(call_and_capture(CALLS[name], variants.concatenate_parts(parts, uns_merge)), fresh)


@for_calls(name for name in CALLS if CALLS[name].after and has_parameter(name, "key_added") and "_of_" not in name)
def test_rerun_removes_derived_results(name):
    data, first = prepare_variant(name), CALLS[name].after[0]
    CALLS[name](data)
    CALLS[first](data)
    assert not find_differences(
        flatten_values(data), flatten_values(CALLS[first](simulate_input(CALLS[name].kind), copy=True))
    )


@pytest.mark.parametrize(
    ("name", "count"),
    [("aanet", "n_archetypes"), ("xdec_reference_free", "n_components"), ("titan", "n_topics"), ("gmdf", "n_shared")],
)
def test_refit_with_other_component_count_replaces_result(name, count):
    data, key = CALLS[name](prepare_variant(name), copy=True, **{count: 4}), CALLS[name].target.__name__
    cs.tl.assign(data, key)
    cs.tl.to_obs(data, key)
    CALLS[name](data)
    assert not find_differences(flatten_values(data), flatten_values(CALLS[name](prepare_variant(name), copy=True)))


@for_calls(name for name in CALLS if has_parameter(name, "copy"))
@pytest.mark.parametrize("copy", [True, False])
def test_copy_or_view_leaves_original_unchanged(name, copy):
    data = prepare_variant(name)
    CALLS[name](data if copy else data[:], copy=copy)
    assert not find_differences(flatten_values(data), flatten_values(prepare_variant(name)))


@for_calls(name for name in CALLS if has_parameter(name, "key_added"))
def test_user_fields_are_not_overwritten(name):
    original = prepare_variant(name)
    n_obs, n_vars = original.shape
    shapes = {"obs": n_obs, "var": n_vars, "obsm": (n_obs, 2), "varm": (n_vars, 2), "layers": original.shape, "uns": 2}
    written = {tuple(path.split("/")[1:3]) for path in get_baseline_outcome(name).values}
    for attribute, field in sorted(path for path in written if path[1] not in getattr(original, path[0])):
        data = original.copy()
        getattr(data, attribute)[field] = np.ones(shapes[attribute])
        outcome = call_and_capture(CALLS[name], data)
        assert outcome.values is None, field
        assert "key_added" in outcome.message


@pytest.mark.parametrize("name", ["xdec", "map_spots"])
def test_transposed_input_raises(name):
    assert "transposed" in call_and_capture(CALLS[name], prepare_variant(name).T).message


@pytest.mark.parametrize("variant", ["integer labels", "integer categories"])
def test_integer_contexts_match_after_round_trip(variant, tmp_path):
    def project_variant(variant):
        model = round_trip(CALLS["gmdf"](prepare_variant("gmdf", variant), copy=True), tmp_path)
        return cs.tl.project(prepare_variant("gmdf", variant, seed=2), model, "gmdf", copy=True).obsm["X_gmdf"]

    np.testing.assert_array_equal(project_variant(variant), project_variant(None))
