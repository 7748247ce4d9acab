import numpy as np
import pandas as pd
import pytest
from scipy import stats

import cytostate as cs
from clinical_helpers import make_obs_data
from helpers import assert_same, round_trip


def test_survival_matches_scipy_and_recovers_hazard_ratio(cohort, tmp_path):
    cohort.obs.loc["3", "time"] = np.nan
    cs.tl.survival(cohort, ["x", "arm"], time="time", event="dead", covariates="age")
    obs, table = cohort.obs.dropna(), cohort.uns["survival"]["table"].set_index("feature")
    arms = [stats.CensoredData.right_censored(part["time"], ~part["dead"]) for _, part in obs.groupby("arm")]
    assert table.loc["arm", "logrank_pvalue"] == pytest.approx(stats.logrank(*arms).pvalue)
    assert table.loc["x", "ci_low"] < np.exp(obs["x"].std()) < table.loc["x", "ci_high"]
    assert table.loc["x", "pvalue"] < 1e-6
    assert table["n_patients"].tolist() == [119, 119]
    curve = cohort.uns["survival"]["curves"].query("group == 'T/NK'")
    np.testing.assert_allclose(curve["survival"], stats.ecdf(arms[0]).sf.evaluate(curve["time"]), atol=1e-12)
    assert curve["at_risk"].iloc[0] == 59
    assert_same(round_trip(cohort, tmp_path), cohort)


def test_survival_with_strata_absorbs_baseline_differences(cohort):
    cohort.obs["site"] = np.where(cohort.obs["x"] > 0, "north", "south")
    cohort.obs["north"] = (cohort.obs["x"] > 0).astype(float)
    cs.tl.survival(cohort, ["x", "north"], time="time", event="dead", strata="site", covariates="site")
    table = cohort.uns["survival"]["table"]
    assert table["hazard_ratio"][0] > 1.5
    assert "strata" in table["note"][1]


def test_survival_with_event_free_group_reports_note(cohort):
    cohort.obs["odd"] = np.where(~cohort.obs["dead"] & (cohort.obs["time"] > 10), "z", "a")
    with pytest.warns(UserWarning, match="No hazard ratio"):
        cs.tl.survival(cohort, "odd", time="time", event="dead")
    row = cohort.uns["survival"]["table"].iloc[0]
    assert np.isnan(row["hazard_ratio"])
    assert "no finite estimate" in row["note"]
    assert np.isfinite(row["logrank_pvalue"])


def test_survival_with_small_group_omits_test(cohort):
    first = np.arange(120) == cohort.obs["time"].where(cohort.obs["dead"]).argmin()
    cohort.obs["stage"], cohort.obs["rare"] = np.where(first, "z", cohort.obs["arm"]), first * 0.3
    cs.tl.survival(cohort, ["stage", "rare"], time="time", event="dead")
    table = cohort.uns["survival"]["table"]
    assert table["pvalue"].isna().tolist() == [False, True, True]
    assert table["note"][1:].str.contains("fewer than 5").all()
    cs.tl.survival(cohort, "arm", time="time", event="dead", mask_obs=~first)
    assert table["logrank_pvalue"][0] == pytest.approx(cohort.uns["survival"]["table"]["logrank_pvalue"][0])


def test_survival_with_boolean_feature_compares_true_with_false(cohort):
    cohort.obs["label"] = np.where(cohort.obs["responds"], "yes", "no")
    cs.tl.survival(cohort, ["responds", "label"], time="time", event="dead")
    flag, label = cohort.uns["survival"]["table"]["hazard_ratio"]
    assert flag == pytest.approx(label)


@pytest.mark.parametrize(
    ("change", "arguments", "message"),
    [
        ({"dead": False}, {}, "None of the 120 patients"),
        ({"dead": "Dead"}, {}, "must be 1 for an event"),
        ({"time": -1}, {}, "at least 0"),
        ({"patient": np.arange(120) // 2}, {}, "120 rows come from 60 patients"),
        ({"patient": np.arange(120) // 2}, {"sample_key": "patient"}, "several values within"),
        ({}, {"clinical": pd.DataFrame({"a": [1]}, ["P1"])}, "0 of 120 samples.*'P1'"),
    ],
)
def test_survival_raises_on_invalid_outcomes(cohort, change, arguments, message):
    cohort.obs = cohort.obs.assign(**change)
    with pytest.raises(ValueError, match=message):
        cs.tl.survival(cohort, "x", time="time", event="dead", **arguments)
    assert not cohort.uns


def test_survival_raises_on_cells_without_sample_key():
    with pytest.raises(ValueError, match="as cells of the same patients"):
        cs.tl.survival(cs.datasets.tumours(), "gene_0", time="months", event="died")


def test_survival_with_partial_clinical_table_joins_by_name(cohort):
    clinical = cohort.obs[["time", "dead"]].iloc[:19:-1].reset_index(names="id").astype({"id": float})
    data = make_obs_data(cohort.obs[["x"]].assign(id=np.arange(120)))
    with pytest.warns(UserWarning, match="Only 100 of 120"):
        cs.tl.survival(data, "x", time="time", event="dead", sample_key="id", clinical=clinical)
    cs.tl.survival(cohort, "x", time="time", event="dead", mask_obs=np.arange(120) >= 20)
    assert_same(data.uns["survival"]["table"], cohort.uns["survival"]["table"], rtol=1e-8)


def test_survival_reproduces_published_logrank_with_repeated_patients(tcga, published_results):
    call = {"keys": "state", "time": "os_days", "event": "os_event"}
    tcga.obs["state"] = tcga.obs[["basal", "her2", "luminal", "epi_normal", "epi_other"]].idxmax(axis=1)
    mask = (tcga.obs["pam50"].isin(["LumA", "LumB"]) & tcga.obs["state"].isin(["her2", "luminal"])).to_numpy()
    with pytest.raises(ValueError, match="normal tissue"):
        cs.tl.survival(tcga, **call)
    with pytest.raises(ValueError, match="591 rows come from 588 patients"):
        cs.tl.survival(tcga, **call, mask_obs=mask)
    tcga.obs_names = [f"row_{i}" for i in range(tcga.n_obs)]
    cs.tl.survival(tcga, **call, mask_obs=mask)
    expected, actual = published_results["logrank_pam50_luminal"], tcga.uns["survival"]
    assert actual["table"]["logrank_statistic"][0] == pytest.approx(expected["chisq"], abs=1e-6)
    assert actual["table"]["logrank_pvalue"][0] == pytest.approx(expected["p"], abs=1e-6)
    for group, curve in actual["curves"].groupby("group"):
        assert (curve["at_risk"].max(), curve["events"].sum()) == (expected[f"n_{group}"], expected[f"events_{group}"])
