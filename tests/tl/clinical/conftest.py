import json

import numpy as np
import pandas as pd
import pytest

from clinical_helpers import make_obs_data


@pytest.fixture
def cohort():
    rng = np.random.default_rng(0)
    table = pd.DataFrame({"x": rng.normal(size=120), "age": rng.normal(60, 9, 120), "arm": ["a", "T/NK"] * 60})
    table["time"] = np.ceil(rng.exponential(20 * np.exp(-table["x"])))
    table["dead"] = rng.random(120) < 0.7
    table["responds"] = table["x"] + rng.normal(size=120) > 0
    return make_obs_data(table)


@pytest.fixture(scope="module")
def published_results(reference):
    return json.loads((reference / "expected/xdec/downstream.json").read_text())


@pytest.fixture
def tcga(reference):
    return make_obs_data(pd.read_csv(reference / "data/xdec_tcga_published.csv.gz", index_col=0))
