import numpy as np
import pandas as pd
import pytest
import statsmodels.formula.api as smf

import cytostate as cs
from helpers import assert_same, round_trip


@pytest.fixture
def cells():
    data = cs.datasets.tumours(8, 60, n_genes=400)
    programs = {name: data.var_names[data.var["program"] == name] for name in ("all_1", "all_2")}
    cs.tl.from_loadings(data, programs, key_added="programs", mask_obs=np.arange(data.n_obs) % 20 > 0)
    cs.tl.overall_expression(data, programs, key_added="scores")
    data.obs["state"] = np.where(data.obsm["true_activity"]["all_1"] > 0.3, "all_1", "other")
    data.obs["total"] = np.ravel(data.X.sum(axis=1))
    return data


@pytest.mark.filterwarnings("ignore:The MLE may be on the boundary")
@pytest.mark.parametrize("key", ["programs", "scores"])
def test_markers_of_scores_match_statsmodels_mixed_model(cells, key, tmp_path):
    cs.tl.markers(cells, "state", sample_key="tumour", key=key)
    table = cells.uns["markers"]["table"].set_index(["group", "component"])
    assert table.loc[("all_1", "all_1"), "marker"]
    assert not table.loc[("all_1", "all_2"), "marker"]
    frame = cells.obs.assign(y=cells.obsm[f"X_{key}"][:, 1].astype(float)).dropna(subset="y")
    fit = smf.mixedlm("y ~ state + np.log(total)", frame.assign(y=frame["y"] / frame["y"].std()), groups="tumour").fit(
        method="powell"
    )
    assert table.loc[("other", "all_2"), "effect"] == pytest.approx(fit.params.iloc[1] * frame["y"].std(), rel=1e-2)
    assert table.loc[("other", "all_2"), "pvalue"] == pytest.approx(
        fit.pvalues.iloc[1] / 2 if fit.params.iloc[1] > 0 else 1 - fit.pvalues.iloc[1] / 2, abs=0.01
    )
    assert_same(round_trip(cells, tmp_path).uns["markers"], cells.uns["markers"])


def test_markers_of_components_follow_rename_but_groups_do_not(cells):
    cells.X = None
    cs.tl.markers(cells, "state", sample_key="tumour", key="programs", depth_key="total")
    cs.tl.rename(cells, "programs", {"all_1": "renamed"})
    assert cells.uns["markers"]["table"].iloc[0][["group", "component"]].tolist() == ["all_1", "renamed"]
    assert cs.pl.volcano(cells, groups="all_1").texts[0].get_text() == "renamed"


def test_volcano_with_two_groups_mirrors_other_group(cells):
    cs.tl.markers(cells, "state", sample_key="tumour")
    table = cells.uns["markers"]["table"].query("marker")
    ax = cs.pl.volcano(cells, groups="all_1", n_labels=3)
    for collection, (group, sign) in zip(ax.collections[1:], (("other", -1), ("all_1", 1)), strict=True):
        rows = table[table["group"] == group]
        np.testing.assert_allclose(collection.get_offsets(), np.c_[sign * rows["effect"], -np.log10(rows["pvalue"])])
    assert sum(len(collection.get_offsets()) for collection in ax.collections) == cells.n_vars
    assert pd.Series([text.get_text() for text in ax.texts[:3]]).isin(rows["gene"][:3]).all()
