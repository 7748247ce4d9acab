"""Clinical columns as they are exported give the same result as clean ones."""

import numpy as np
import pandas as pd
import pytest

import cytostate as cs
from clinical_helpers import make_obs_data
from helpers import assert_same, round_trip

ROWS = np.arange(120)


def get_table(tool, data, *arguments, **options):
    return tool(data, *arguments, copy=True, **options).uns[tool.__name__]["table"]


def assign_columns(data, **columns):
    return make_obs_data(data.obs.assign(**columns))


@pytest.mark.parametrize("placeholder", ["[Not Available]", "NA", " unknown", "'--", "", "#N/A", "not reported"])
@pytest.mark.parametrize("is_saved", [False, True])
def test_placeholders_equal_missing_values(cohort, placeholder, is_saved, tmp_path):
    cohort.obs["age"] = cohort.obs["age"].round()
    masks = {name: index == ROWS % 11 for index, name in enumerate(["age", "arm", "time", "dead", "responds"])}
    clean = assign_columns(cohort, **{name: cohort.obs[name].mask(mask) for name, mask in masks.items()})
    text = assign_columns(cohort, **{n: cohort.obs[n].astype(str).mask(mask, placeholder) for n, mask in masks.items()})
    text = round_trip(text, tmp_path) if is_saved else text
    for tool, keys, options in [
        (cs.tl.associate, "x", {"columns": ["age", "arm"]}),
        (cs.tl.survival, ["x", "age", "arm"], {"time": "time", "event": "dead"}),
        (cs.tl.survival, "x", {"time": "time", "event": "dead", "covariates": "age", "strata": "arm"}),
        (cs.tl.response, ["x", "age"], {"outcome": "responds", "cv": 2}),
    ]:
        assert_same(get_table(tool, text, keys, **options), get_table(tool, clean, keys, **options))


@pytest.mark.parametrize("dtype", [object, "string", "category"])
def test_associate_with_numbers_as_text_fits_slope(cohort, dtype):
    text = assign_columns(cohort, age=cohort.obs["age"].astype(str).astype(dtype))
    assert_same(get_table(cs.tl.associate, text, "x", "age"), get_table(cs.tl.associate, cohort, "x", "age"), rtol=1e-9)


@pytest.mark.parametrize(
    "labels",
    [
        pd.Categorical((ROWS % 3).astype(str)),
        pd.Categorical((ROWS % 25).astype(str)),
        pd.Categorical(ROWS % 3 * 10),
        np.array(["1.1", "1.10", "2.1"])[ROWS % 3],
        np.array(["01", "02", "06"])[ROWS % 3],
        np.array(["None", "-", "NE"])[ROWS % 3],
    ],
)
def test_associate_keeps_codes_and_identifiers_as_groups(cohort, labels):
    assert len(get_table(cs.tl.associate, assign_columns(cohort, code=labels), "x", "code")) == len(set(labels)) - 1


def test_associate_keeps_patient_identifiers_as_groups(cohort):
    data = assign_columns(cohort, patient=(ROWS // 2 + 100).astype(str))
    paired = get_table(cs.tl.associate, data, "x", "arm", pair_key="patient")
    assert_same(get_table(cs.tl.associate, data, "x", "arm", covariates="patient"), paired, rtol=1e-9)


@pytest.mark.parametrize(("old", "new"), [("60.0", ">89"), (".0", ",5")])
def test_associate_raises_on_partly_numeric_text(cohort, old, new):
    age = cohort.obs["age"].round().astype(str).str.replace(old, new)
    with pytest.raises(ValueError, match=f"'age' must hold numbers, but is '.*{new}' for '\\d+'"):
        cs.tl.associate(assign_columns(cohort, age=age), "x", "age")


def test_associate_ignores_placeholders_in_pair_key(cohort):
    pairs = pd.Series((ROWS // 2).astype(str), cohort.obs_names)
    tables = [
        get_table(
            cs.tl.associate, assign_columns(cohort, donor=pairs.mask(ROWS < 10, value)), "x", "arm", pair_key="donor"
        )
        for value in ("Unknown", None)
    ]
    assert_same(*tables)
    assert tables[0]["n_samples"][0] == 110


def test_by_sample_parses_clinical_columns_and_keeps_unknown_cell_type():
    data = make_obs_data(pd.DataFrame({"id": list("aabb"), "type": ["T", "Unknown", "T", "T"]}))
    clinical = pd.DataFrame({"age": ["61", "[Not Available]"], "stage": ["NA", "II"]}, list("ab"))
    table = cs.get.by_sample(data, "type", "id", clinical=clinical)
    assert table["type=Unknown"].tolist() == [0.5, 0]
    np.testing.assert_array_equal(table["age"], [61, np.nan])
    assert table["stage"].isna().tolist() == [True, False]


def test_by_sample_matches_identifiers_as_text():
    data = make_obs_data(pd.DataFrame({"id": ["1.1", "1.10", "007"], "x": 0.0}))
    table = cs.get.by_sample(data, "x", "id", clinical=pd.DataFrame({"age": [1, 2, 3]}, ["1.10", " 1.1", "007"]))
    assert table["age"].to_dict() == {"007": 3, "1.1": 2, "1.10": 1}
    numeric = pd.DataFrame({"age": [1, 3]}, [1.1, 7])
    assert cs.get.by_sample(data[1:], "x", "id", clinical=numeric)["age"].to_dict() == {"007": 3, "1.10": 1}
    with pytest.raises(ValueError, match=r"cannot distinguish.*'1\.1', '1\.10'"):
        cs.get.by_sample(data, "x", "id", clinical=numeric)


@pytest.mark.parametrize(("event", "fraction"), [(False, 1), (True, 1), (False, 0.4), (True, 0.7)])
def test_survival_raises_if_time_is_missing_mainly_for_one_event_class(cohort, event, fraction):
    cohort.obs["time"] = cohort.obs["time"].mask((cohort.obs["dead"] == event) & (120 * fraction > ROWS))
    with pytest.raises(ValueError, match=r"missing for .* censored patients"):
        cs.tl.survival(cohort, "x", time="time", event="dead")


def test_survival_accepts_time_missing_at_random(cohort):
    cohort.obs["time"] = cohort.obs["time"].mask(ROWS < 60)
    assert get_table(cs.tl.survival, cohort, "x", time="time", event="dead")["n_patients"][0] == 60


@pytest.mark.parametrize("columns", [{"case": ROWS % 2}, {"Case": "tumour"}, {"donor": ROWS < 9}, {"patient": "NA"}])
def test_unused_columns_are_not_patient_identifiers(cohort, columns):
    data = assign_columns(cohort, **columns)
    assert get_table(cs.tl.survival, data, "x", time="time", event="dead")["n_patients"][0] == 120
    assert get_table(cs.tl.associate, data, "x", "arm")["n_samples"][0] == 120


def test_survival_raises_on_repeated_case_id(cohort):
    with pytest.raises(ValueError, match="from 60 patients"):
        cs.tl.survival(assign_columns(cohort, case_submitter_id=ROWS // 2), "x", time="time", event="dead")


@pytest.mark.parametrize(
    ("labels", "options"),
    [
        (["PR", "SD", "PD", "NE"], {"positive": "PD"}),
        (["CR", "pr ", "pd", "Not Evaluable"], {"positive": ["SD", "PD"]}),
        (["R", "R", "NR", "Unknown"], {"positive": "NR"}),
        (["good", "fair", "poor", "withdrew"], {"positive": "poor", "negative": ["good", "fair"]}),
        (["Unknown", "good", "poor", "other"], {"positive": "poor", "negative": ["good", "Unknown"]}),
        ([0, 1, 2, 9], {"positive": 2, "negative": [0, 1]}),
    ],
)
def test_response_leaves_out_unknown_labels(cohort, labels, options):
    codes = np.where(ROWS % 5 == 0, 3, np.where(cohort.obs["responds"], 2, ROWS % 2))
    actual = get_table(
        cs.tl.response, assign_columns(cohort, best=np.array(labels)[codes]), "x", "best", cv=2, **options
    )
    assert_same(actual, get_table(cs.tl.response, cohort, "x", "responds", cv=2, mask_obs=codes < 3))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"positive": "poor"}, "'good', 'withdrew'.*negative="),
        ({"positive": "poor", "negative": ["poor", "good"]}, "both include 'poor'"),
        ({"negative": "good"}, "positive="),
    ],
)
def test_response_raises_on_ambiguous_classes(cohort, options, message):
    data = assign_columns(cohort, best=np.array(["poor", "good", "withdrew"])[ROWS % 3])
    with pytest.raises(ValueError, match=message):
        cs.tl.response(data, "x", "best", **options)


def test_response_with_fit_to_needs_no_outcome_in_reference(cohort):
    reference = make_obs_data(cohort.obs[["x"]].assign(growth=2 * cohort.obs["x"] + 1))
    cs.tl.response(cohort, "x", "responds", fit_to="growth", reference=reference)
    np.testing.assert_allclose(cohort.uns["response"]["coefficients"]["coefficient"], [1, 2])
    row = cohort.uns["response"]["table"].iloc[0]
    assert (row["n_train"], row["n_patients"]) == (120, 120)
    assert row["auc"] > 0.75
    assert np.isnan(row["auc_train"])


def test_response_accepts_one_signature_scored_in_two_cohorts():
    cohorts = [cs.datasets.tumours(4, 30, n_genes=350, rng=seed) for seed in range(2)]
    for data in cohorts:
        cs.tl.overall_expression(data, {"program": list(data.var_names[:10])})
    options = {"positive": "B", "sample_key": "tumour", "reference": cohorts[1]}
    assert get_table(cs.tl.response, cohorts[0], "overall_expression", "group", **options)["n_patients"][0] == 4


def test_associate_without_sample_key_accepts_bulk_and_raises_on_cells(cohort):
    bulk = cs.pp.pseudobulk(cs.datasets.tumours(200, 20, n_genes=350), "tumour")
    bulk.obs["x"], bulk.obs["arm"] = np.random.default_rng(0).normal(size=200), np.arange(200) % 2
    assert get_table(cs.tl.associate, bulk, "x", "arm")["n_samples"][0] == 200
    cells = cs.datasets.tumours(4)
    for data, keys in [(cells, ("gene_0", "group")), (assign_columns(cohort, sample_id=ROWS % 6), ("x", "arm"))]:
        with pytest.raises(ValueError, match="sample_key"):
            cs.tl.associate(data, *keys)
        with pytest.raises(ValueError, match="sample_key"):
            cs.tl.response(data, *keys, positive="B")
        assert get_table(cs.tl.associate, data, *keys, sample_key=None)["n_samples"][0] == data.n_obs
