import numpy as np
import pandas as pd
import pytest

import cytostate as cs
from helpers import assert_same, round_trip


@pytest.fixture
def cells():
    cells = cs.datasets.planted_topics(300, 4, n_genes=200, depth=200)
    cells.obs["hours"] = np.arange(300) % 3 * 24
    cs.tl.titan(cells, 4, mask_obs=np.arange(300) >= 20)
    return cells


def test_bin_cells_uses_quantiles_of_masked_cells(cells, tmp_path):
    treated = cells.obs["hours"] > 0
    cs.tl.bin_cells(cells, "titan", ["Topic_3", 0], mask_obs=treated)
    scores, labels = cs.get.weights(cells, "titan")[treated].dropna(), cells.obs["titan_bin_cells"]
    for component, other in (("Topic_3", "Topic_1"), ("Topic_1", "Topic_3")):
        inside = (scores[component] > scores[component].quantile(0.8)) & (scores[other] < scores[other].quantile(0.75))
        assert labels.index[labels == component].tolist() == scores.index[inside].tolist() != []
    assert labels.index[labels != "excluded"].equals(scores.index)
    assert_same(round_trip(cells, tmp_path), cells)


@pytest.mark.parametrize("kind", ["zscore", "simplex"])
def test_delta_control_subtracts_control_median(cells, kind, tmp_path):
    cells.uns["titan"]["weights_kind"] = kind
    cs.tl.delta_control(cells, "titan", "hours", control=0)
    scores, hours = cs.get.weights(cells, "titan"), cells.obs["hours"]
    scores = scores if kind == "zscore" else (scores - scores.mean()) / scores.std()
    delta = scores - scores[hours == 0].median()
    np.testing.assert_allclose(cells.obsm["X_titan_delta_control"], delta, atol=1e-5)
    table, grouped = cells.uns["titan_delta_control"]["table"], delta.groupby(hours)
    for name, values in {"mean": grouped.mean(), "median": grouped.median(), "q25": grouped.quantile(0.25)}.items():
        np.testing.assert_allclose(table.pivot(index="group", columns="component", values=name), values, atol=1e-5)
    assert_same(round_trip(cells, tmp_path), cells)


def test_rename_updates_contrast_results(cells):
    cs.tl.bin_cells(cells, "titan", [0, 1])
    cs.tl.delta_control(cells, "titan", "hours", control=0)
    cs.tl.rename(cells, "titan", {"Topic_1": "ESR1"})
    assert cells.obs["titan_bin_cells"].cat.categories[0] == "ESR1"
    assert cells.uns["titan_delta_control"]["table"]["component"][0] == "ESR1"


def test_titan_refit_removes_contrast_results(cells):
    cs.tl.bin_cells(cells, "titan", [0, 1])
    cs.tl.delta_control(cells, "titan", "hours", control="0")
    cs.tl.titan(cells, 3)
    assert set(cells.uns) == {"titan"}
    assert "titan_bin_cells" not in cells.obs


def test_contrasts_invalid_arguments_raise_without_mutation(cells):
    cells.obs["dose"] = pd.Categorical([None, *["low"] * 298, None])
    before = cells.copy()
    for call, args, options, message in [
        (cs.tl.bin_cells, "Topic_1", {}, "two different"),
        (cs.tl.bin_cells, [1, "Topic_2"], {}, "two different"),
        (cs.tl.bin_cells, [0, "Topic_9"], {}, "not in the components"),
        (cs.tl.bin_cells, [0, 1], {"high": 0.2}, "low <= high"),
        (cs.tl.bin_cells, [0, 1], {"mask_obs": np.arange(300) < 20}, "left out"),
        (cs.tl.delta_control, "hours", {"control": "vehicle"}, "Available: '0', '24', '48'"),
        (cs.tl.delta_control, "dose", {"control": "low"}, "missing for 1 "),
    ]:
        with pytest.raises((ValueError, KeyError), match=message):
            call(cells, "titan", args, **options)
    assert_same(cells, before)
