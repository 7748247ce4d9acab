import numpy as np
import pytest
from statsmodels.duration.hazard_regression import PHReg

from cytostate._methods.clinical.cox import CoxModel


@pytest.mark.parametrize("n_strata", [None, 4])
def test_cox_model_with_efron_ties_matches_statsmodels(n_strata):
    rng = np.random.default_rng(0)
    design = rng.normal(size=(150, 3))
    time, event = np.ceil(rng.exponential(5 * np.exp(design[:, 0]))), (rng.random(150) < 0.6).astype(float)
    strata = n_strata and rng.integers(n_strata, size=150)
    expected = PHReg(time, design, event, strata=strata, ties="efron").fit()
    actual = CoxModel(time, design, event, strata).fit(disp=False)
    for name in ("params", "bse", "pvalues", "llf"):
        np.testing.assert_allclose(getattr(actual, name), getattr(expected, name), rtol=1e-8)
