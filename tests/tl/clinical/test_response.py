import numpy as np
import pandas as pd
import pytest

import cytostate as cs
from clinical_helpers import make_obs_data
from helpers import assert_same, round_trip

VERTICES = ["basal", "her2", "luminal"]


def test_response_with_reversed_cohort_gives_auc_below_half(cohort, tmp_path):
    first = np.arange(120) < 60
    cs.tl.response(cohort, ["x", "age"], "responds")
    row = cohort.uns["response"]["table"].iloc[0]
    assert row["auc"] > 0.75
    assert 0.65 < row["ci_low"] < row["auc"] < row["ci_high"]
    assert_same(round_trip(cohort, tmp_path), cohort)
    cohort.obs["responds"] ^= first
    cs.tl.response(cohort, "x", "responds", reference=cohort, mask_obs=first, reference_mask_obs=~first)
    assert cohort.uns["response"]["table"]["auc"][0] < 0.3
    with pytest.raises(ValueError, match="60 patients are in both"):
        cs.tl.response(cohort, "x", "responds", reference=cohort, mask_obs=first)


def test_response_cv_auc_is_not_inflated():
    # In folds of one responder and one other, ranks within a fold would give an AUC near 1.
    data = make_obs_data(pd.DataFrame({"x": np.r_[0:10, 4.5:14.5], "responds": np.arange(20) >= 10}))
    cs.tl.response(data, "x", "responds", cv=10)
    assert data.uns["response"]["table"]["auc"][0] == pytest.approx(0.85, abs=0.03)


def test_response_with_perfect_auc_has_wide_interval():
    data = make_obs_data(pd.DataFrame({"x": np.r_[0:4, 10:14], "responds": np.arange(8) >= 4}))
    cs.tl.response(data, "x", "responds", reference=data.copy())
    cs.tl.response(data, "x", "responds", key_added="folds")
    fixed, folds = (data.uns[key]["table"].iloc[0] for key in ("response", "folds"))
    assert fixed["auc"] == folds["auc"] == fixed["ci_high"] == 1
    assert folds["ci_low"] < fixed["ci_low"] < 0.7


def test_response_least_squares_ignores_rounding_of_proportions():
    rng = np.random.default_rng(0)
    obs = pd.DataFrame(rng.dirichlet([2, 2, 2], 40).astype(np.float32), columns=["a", "b", "c"])
    obs["growth"] = obs["a"] - obs["c"] + rng.normal(0, 0.05, 40)
    obs["responds"] = obs["growth"] > 0
    data = make_obs_data(obs)
    cs.tl.response(data, ["a", "b", "c"], "responds", fit_to="growth")
    np.testing.assert_allclose(data.uns["response"]["coefficients"]["coefficient"], [0, 1, 0, -1], atol=0.15)


def test_response_raises_on_components_of_separate_fits():
    cohorts = [cs.datasets.tumours(4, 60, n_genes=350, rng=seed) for seed in range(2)]
    for data in cohorts:
        cs.tl.titan(data, 3)
    with pytest.raises(ValueError, match=r"cs\.tl\.project"):
        cs.tl.response(cohorts[0], "titan", "group", positive="B", sample_key="tumour", reference=cohorts[1])


@pytest.fixture
def models(reference):
    """The PDX models of Murillo et al. (2023) that pass the filters of their simplex map."""
    table = pd.read_csv(reference / "data/xdec_pdx_published.csv", index_col=0)
    vertex_total = table[VERTICES].sum(axis=1)
    return make_obs_data(table[(vertex_total + table["epi_normal"] + table["epi_other"] > 0.7) & (vertex_total > 0.1)])


@pytest.mark.parametrize(
    ("training_drug", "outcome", "positive", "expected_auc"),
    [
        ("carboplatin", "cisplatin_recist", ["SD", "PD"], 0.800),
        ("carboplatin", "cisplatin_recist", ["PR", "SD", "PD"], 0.732),
        ("docetaxel", "paclitaxel_recist", ["SD", "PD"], 0.667),
        ("docetaxel", "paclitaxel_recist", ["PR", "SD", "PD"], 0.581),
    ],
)
def test_response_reproduces_figure_7a_auc(reference, models, training_drug, outcome, positive, expected_auc):
    training, validation = (models[models.obs["cohort"] == name].copy() for name in ("BCM", "RMGCRC"))
    validation.obs = validation.obs.join(pd.read_csv(reference / "data/xdec_pdx_validation_response.csv", index_col=0))
    fit_to = f"{training_drug}_logfc"
    cs.tl.response(validation, VERTICES, outcome, positive=positive, fit_to=fit_to, reference=training)
    row = validation.uns["response"]["table"].iloc[0]
    assert row["n_patients"] == 22
    assert row["auc"] == pytest.approx(expected_auc, abs=5e-4)


@pytest.mark.parametrize("drug", ["carboplatin", "docetaxel"])
def test_response_reproduces_published_model(models, published_results, drug):
    train, test = (models.obs["cohort"] == name for name in ("BCM", "RMGCRC"))
    call = {"keys": VERTICES, "outcome": f"{drug}_response", "positive": ["SD", "PD"], "fit_to": f"{drug}_logfc"}
    cs.tl.response(models, **call, mask_obs=train, cv="loo")
    cs.tl.response(models, **call, mask_obs=test, reference=models, reference_mask_obs=train, key_added="new")
    expected, actual = published_results["pdx_linear_model"][drug], models.uns["response"]
    np.testing.assert_allclose(actual["coefficients"]["coefficient"], list(expected["coef"].values()), atol=1e-6)
    assert actual["table"]["auc"][0] == pytest.approx(expected["auc_nonresponse_leave_one_out"], abs=1e-6)
    assert actual["table"]["auc_train"][0] == pytest.approx(expected["auc_nonresponse_in_sample"], abs=1e-6)
    assert actual["table"]["r2_train"][0] == pytest.approx(expected["r2"], abs=1e-6)
    assert models.uns["new"]["scores"]["score"].to_dict() == pytest.approx(expected["rmgcrc_prediction"], abs=1e-6)
