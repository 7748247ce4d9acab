import anndata as ad
import numpy as np
import pandas as pd
import pytest
from anndata import AnnData

import cytostate as cs
from helpers import STORAGES, assert_same, convert_storage, round_trip

KEY = "markers_normalized"
N_CELLS = 4000


def make_adata(**markers):
    table = pd.DataFrame(markers)
    return AnnData(table.set_axis(table.index.astype(str)))


def simulate_stain(fraction, shift=3.0, seed=0):
    """Return raw intensities of which the first `fraction` are positive."""
    return 2 ** (
        np.random.default_rng(seed).normal(8, 0.35, N_CELLS) + shift * (np.arange(N_CELLS) < fraction * N_CELLS)
    )


def get_gate_table(adata):
    return adata.uns[KEY]["table"].set_index("marker")


def get_calls(adata):
    return adata.layers[KEY][:, 0] > 0


@pytest.mark.parametrize("fraction", [0.004, 0.05, 0.5, 0.93])
def test_normalize_markers_separates_two_populations(fraction):
    adata = make_adata(CD3=simulate_stain(fraction))
    cs.pp.normalize_markers(adata)
    assert np.count_nonzero(get_calls(adata) != (np.arange(N_CELLS) < fraction * N_CELLS)) <= 2
    fit = get_gate_table(adata).loc["CD3"]
    assert fit["positive_share"] == get_calls(adata).mean()
    ratios = (adata.X - fit["background"]) / (fit["gate"] - fit["background"])
    expected = (np.sign(ratios) * np.log2(1 + np.abs(ratios)) - 1) / fit["scale"]
    np.testing.assert_allclose(adata.layers[KEY], expected, atol=1e-5)
    assert np.median(expected[get_calls(adata)]) - expected[np.argmin(np.abs(ratios))] == pytest.approx(1, abs=0.01)


@pytest.mark.parametrize(
    "draw",
    [
        lambda rng: rng.lognormal(6, 0.3, N_CELLS),
        lambda rng: rng.normal(200, 40, N_CELLS).clip(1),
        lambda rng: rng.gamma(3, 50, N_CELLS),
        lambda rng: 100 + rng.gamma(2, 30, N_CELLS),
        lambda rng: rng.poisson(3, N_CELLS),
        lambda rng: rng.normal(0, 30, N_CELLS).clip(0),
        lambda rng: np.full(N_CELLS, 100.0),
    ],
)
def test_normalize_markers_noise_stays_negative(draw):
    adata = make_adata(CD3=draw(np.random.default_rng(1)))
    with pytest.warns(UserWarning, match="CD3.*one population"):
        cs.pp.normalize_markers(adata)
    assert get_calls(adata).mean() < 0.01


@pytest.mark.parametrize("fraction", [0.1, 0.5])
def test_normalize_markers_separates_populations_in_small_sample(fraction):
    truth = np.arange(300) < 300 * fraction
    adata = AnnData(2 ** (np.random.default_rng(5).normal(8, 0.4, (300, 20)) + 1.6 * truth[:, None]))
    cs.pp.normalize_markers(adata)
    assert np.mean((adata.layers[KEY] > 0) == truth[:, None]) > 0.96


def make_cores(fractions, gains):
    """Return cores with these CD45-positive fractions; two other markers show each core's gain."""
    gain = np.repeat(gains, N_CELLS)
    columns = {"CD45": fractions, "ECAD": [0.3] * len(fractions), "SMA": [0.2] * len(fractions)}
    adata = make_adata(
        **{
            m: gain * np.concatenate([simulate_stain(s, seed=i) for i, s in enumerate(marker_fractions)])
            for m, marker_fractions in columns.items()
        }
    )
    adata.obs["core"] = np.repeat(range(len(fractions)), N_CELLS)
    return adata


def test_normalize_markers_unimodal_batch_takes_cohort_gate():
    adata = make_cores([0.3, 0.6, 1, 0], [1, 1.2, 0.8, 1.3])
    with pytest.warns(UserWarning, match="^'CD45 in 2': .* taken as positive"):
        cs.pp.normalize_markers(adata, batch_key="core")
    np.testing.assert_allclose(get_gate_table(adata).loc["CD45", "positive_share"], [0.3, 0.6, 1, 0], atol=0.002)
    cs.tl.lineage(adata)
    assert "other" not in set(adata.obs["lineage"][adata.obs["core"] == 2])


@pytest.mark.parametrize(
    ("tool", "ubiquitous", "others", "label"),
    [("lineage", ["CD45"], ["ECAD", "SMA"], "immune"), ("mpi", ["Ki67", "MCM2"], ["PCNA", "p21"], "proliferative")],
)
def test_labels_raise_on_unimodal_majority_marker(tool, ubiquitous, others, label):
    adata = make_adata(
        **{name: simulate_stain(1) for name in ubiquitous}, **{name: simulate_stain(0.05) for name in others}
    )
    with pytest.warns(UserWarning, match="'foreground'"):
        cs.pp.normalize_markers(adata)
    with pytest.warns(UserWarning, match="'foreground'"):
        reapplied = cs.pp.normalize_markers(adata, gates=adata.uns[KEY]["table"], copy=True)
    for data in (adata, reapplied, ad.concat([adata[:100], adata[100:]])):
        with pytest.raises(ValueError, match=f"'{ubiquitous[0]}'.*one population.*'foreground'"):
            getattr(cs.tl, tool)(data)
    for model, fraction in (("foreground", 1), ("background", 0)):
        cs.pp.normalize_markers(adata, model=dict.fromkeys(ubiquitous, model))
        getattr(cs.tl, tool)(adata)
        assert (adata.obs[tool][N_CELLS // 20 :] == label).mean() == pytest.approx(fraction, abs=0.01)


@pytest.mark.parametrize(
    ("n_cells", "draw"),
    [
        (300, lambda rng, size: rng.uniform(100, 300, size)),
        (300, lambda rng, size: rng.normal(200, 40, size).clip(1)),
        (300, lambda rng, size: 100 + rng.gamma(2, 30, size)),
        (300, lambda rng, size: 100 + rng.lognormal(4, 0.6, size)),
        (300, lambda rng, size: rng.triangular(80, 100, 500, size)),
        (300, lambda rng, size: 100 + rng.exponential(120, size)),
        (5000, lambda rng, size: 100 + rng.exponential(120, size)),
    ],
)
def test_normalize_markers_noise_is_not_split_by_chance(n_cells, draw):
    adata = AnnData(draw(np.random.default_rng(5), (n_cells, 60)))
    with pytest.warns(UserWarning, match="one population"):
        cs.pp.normalize_markers(adata)
    assert get_gate_table(adata)["positive_share"].max() < 0.05


def test_normalize_markers_skewed_noise_stays_negative_after_median_subtraction():
    values = np.random.default_rng(5).gamma(2, 30, (N_CELLS, 60))
    adata = AnnData((values - np.median(values, axis=0)).clip(0))
    with pytest.warns(UserWarning, match="one population"):
        cs.pp.normalize_markers(adata)
    assert get_gate_table(adata)["positive_share"].mean() < 0.01


def test_normalize_markers_skewed_empty_slide_stays_negative_in_stained_cohort():
    noise = 200 + np.random.default_rng(5).exponential(80, N_CELLS)
    adata = make_adata(CD3=np.concatenate([simulate_stain(0.3), simulate_stain(0.2, seed=1), noise]))
    adata.obs["sample"] = np.repeat(["slide0", "slide1", "empty"], N_CELLS)
    cs.pp.normalize_markers(adata)
    assert get_calls(adata)[-N_CELLS:].mean() < 0.01


def test_normalize_markers_graded_stain_is_not_taken_for_noise():
    rng = np.random.default_rng(0)
    levels = rng.triangular(0, 0, 7, 1500) + rng.normal(9, 0.3, 1500)  # a log-concave histogram
    adata = make_adata(Ki67=2**levels)
    cs.pp.normalize_markers(adata)
    assert get_calls(adata)[levels > 13.5].all()
    assert not get_calls(adata)[levels < 9.5].any()


def make_cohort(transforms, fraction=0.2, shift=1.5):
    """Return samples of three markers with overlapping populations, each passed through its transform."""
    columns = {
        marker: np.concatenate([step(simulate_stain(fraction, shift, 10 * i + j)) for i, step in enumerate(transforms)])
        for j, marker in enumerate(["CD3", "CD8", "FOXP3"])
    }
    adata = make_adata(**columns)
    adata.obs["sample"] = np.repeat([f"slide{i}" for i in range(len(transforms))], N_CELLS)
    return adata


@pytest.mark.parametrize("transform", [lambda x: 100 * x, lambda x: x / 65535, lambda x: x + 5000, lambda x: x - 256])
def test_normalize_markers_is_invariant_to_gain_and_offset(transform):
    expected = cs.pp.normalize_markers(make_cohort([np.copy] * 2, shift=1), copy=True).layers[KEY]
    actual = cs.pp.normalize_markers(make_cohort([transform] * 2, shift=1), copy=True).layers[KEY]
    np.testing.assert_allclose(actual, expected, atol=1e-4)


@pytest.mark.parametrize("transform", [lambda x: 8 * x, lambda x: x + 3000])
def test_normalize_markers_bright_slide_is_not_called_positive(transform):
    adata = make_cohort([np.copy, np.copy, transform])
    cs.pp.normalize_markers(adata)
    np.testing.assert_allclose(get_gate_table(adata)["positive_share"], 0.2, atol=0.03)


def test_normalize_markers_tiny_or_unlabelled_sample_takes_cohort_gate():
    adata = make_cohort([np.copy] * 2, shift=3)
    adata.obs.loc[adata.obs_names[:5], "sample"] = "tiny"
    adata.obs.loc[adata.obs_names[-5:], "sample"] = None
    cs.pp.normalize_markers(adata)
    assert get_gate_table(adata).loc["CD3", "batch"].tolist() == ["slide0", "slide1", "tiny", "unlabelled"]
    np.testing.assert_array_equal(get_calls(adata), np.arange(2 * N_CELLS) % N_CELLS < 0.2 * N_CELLS)


def test_normalize_markers_uses_t_cells_as_positive_controls_for_cd45():
    adata = make_adata(CD45=simulate_stain(1, seed=1), CD3=simulate_stain(0.3))
    cs.pp.normalize_markers(adata)
    assert get_gate_table(adata).loc["CD45", "model"] == "controls"
    assert get_calls(adata).mean() > 0.9


def test_normalize_markers_uses_other_lineage_as_negative_control():
    adata = make_adata(Keratin=simulate_stain(0.96, shift=1.2, seed=1), CD45=simulate_stain(0.04)[::-1])
    cs.pp.normalize_markers(adata)
    assert np.mean(get_calls(adata) == (np.arange(N_CELLS) < 0.96 * N_CELLS)) > 0.9


def test_normalize_markers_transfers_manual_gate_after_alignment():
    adata = make_cohort([np.copy, lambda x: 4 * x + 1000])
    cs.pp.normalize_markers(adata, gates=pd.DataFrame({"slide0": {"CD3": 900.0}}))
    table = get_gate_table(adata).loc["CD3"]
    assert table["model"].tolist() == ["manual", "transferred"]
    assert table["gate"].tolist() == [900, pytest.approx(4 * 900 + 1000, rel=0.08)]


LONG_GATES = pd.DataFrame(
    {
        "sample_id": ["slide0--unmicst_cell", "slide1"] * 2,
        "marker_id": ["CD3"] * 2 + ["CD99"] * 2,
        "gate_value": [500, 600, 1, 2],
    }
)
WIDE_GATES = LONG_GATES.pivot(index="sample_id", columns="marker_id", values="gate_value").rename_axis(
    index=None, columns=None
)


@pytest.mark.parametrize(
    "gates",
    [
        LONG_GATES,
        WIDE_GATES,
        WIDE_GATES.T,
        WIDE_GATES.reset_index(names="slideName"),
        WIDE_GATES.T.reset_index(names="markers"),
    ],
)
def test_normalize_markers_reads_published_gate_layouts(gates):
    adata = make_cohort([np.copy] * 2)
    cs.pp.normalize_markers(adata, gates=gates)
    assert get_gate_table(adata).loc["CD3", "gate"].tolist() == [500, 600]
    assert get_gate_table(adata)["model"].eq("manual").sum() == 2


def test_normalize_markers_numbered_slides_are_not_taken_for_markers():
    adata = make_cohort([np.copy] * 2)
    adata.var_names, adata.obs["sample"] = ["CD3", "PD-1", "DNA_2"], np.repeat([1, 2], N_CELLS)
    cs.pp.normalize_markers(adata, gates=pd.DataFrame({1: {"CD3": 500}, 2: {"CD3": 600}}))
    assert get_gate_table(adata).loc["CD3", "gate"].tolist() == [500, 600]


def test_normalize_markers_zero_in_long_layout_is_an_unset_gate():
    adata = make_cohort([np.copy] * 2)
    cs.pp.normalize_markers(adata, gates=LONG_GATES.assign(gate_value=[500, 0, 0, 0]))
    assert get_gate_table(adata).loc["CD3", "model"].tolist() == ["manual", "transferred"]


def test_normalize_markers_default_table_applies_to_new_slides():
    fitted, new = cs.pp.normalize_markers(make_cohort([np.copy] * 3), copy=True), make_cohort([np.copy] * 2)
    reapplied = cs.pp.normalize_markers(fitted, gates=fitted.uns[KEY]["table"], copy=True)
    np.testing.assert_array_equal(reapplied.layers[KEY], fitted.layers[KEY])
    new.obs["sample"] = "new_" + new.obs["sample"]
    cs.pp.normalize_markers(new, gates=fitted.uns[KEY]["table"])
    assert get_gate_table(new).loc["CD3", "gate"] == get_gate_table(fitted).loc["CD3", "gate"].median()


def test_normalize_markers_named_and_manual_gates_use_log2_scale_of_pooled_samples():
    adata = make_cohort([np.copy] * 2, shift=3)
    cs.pp.normalize_markers(adata, gates={"CD3": 700}, model={"CD8": "two"})
    table = get_gate_table(adata).loc[["CD3", "CD8"]].drop_duplicates(["cutoff", "scale"])
    np.testing.assert_allclose(table["scale"], [3, 3], atol=0.05)
    expected = (np.log2(adata.X[:, :2] + 1) - table["cutoff"].to_numpy()) / table["scale"].to_numpy()
    np.testing.assert_allclose(adata.layers[KEY][:, :2], expected, atol=1e-5)


def test_normalize_markers_value_equal_to_log_gate_is_negative():
    adata = make_adata(CD3=np.arange(1, 501.0))
    for value in (100, 250, 499):
        cs.pp.normalize_markers(adata, gates={"CD3": np.log1p(value)}, gate_scale="log1p")
        assert get_calls(adata).sum() == 500 - value


def test_normalize_markers_rejects_log_gate_on_dim_image_unless_declared_raw():
    adata = make_adata(CD3=simulate_stain(0.3, shift=4) / 150)
    with pytest.raises(ValueError, match="gate_scale='log1p'"):
        cs.pp.normalize_markers(adata, gates={"CD3": np.log1p(7)})
    cs.pp.normalize_markers(adata, gates={"CD3": np.log1p(7)}, gate_scale="raw")
    np.testing.assert_array_equal(get_calls(adata), adata.X[:, 0] > np.log1p(7))


def test_normalize_markers_subsampled_fit_counts_all_cells():
    adata = make_adata(CD3=np.concatenate([simulate_stain(0.3, seed=seed) for seed in range(10)]))
    cs.pp.normalize_markers(adata)
    assert get_gate_table(adata).loc["CD3", ["n_cells", "positive_share"]].tolist() == [
        10 * N_CELLS,
        pytest.approx(0.3, abs=1e-3),
    ]


def test_normalize_markers_detects_shoulder_without_valley():
    rng = np.random.default_rng(0)
    adata = make_adata(KI67=2 ** np.concatenate([rng.uniform(10, 13, N_CELLS), rng.normal(10, 0.35, N_CELLS // 2)]))
    cs.pp.normalize_markers(adata)
    assert 0.4 < get_calls(adata).mean() < 0.67


@pytest.mark.parametrize(("model", "fraction"), [("auto", 0.03), ("three", 0.03), ("auto", 0.1)])
def test_normalize_markers_ignores_damaged_dim_cells(model, fraction):
    raw = simulate_stain(0.3, shift=2)
    raw[-int(fraction * N_CELLS) :] /= 100
    adata = make_adata(CD3=raw)
    cs.pp.normalize_markers(adata, model=model)
    assert get_calls(adata).mean() == pytest.approx(0.3, abs=0.01)


@pytest.mark.parametrize(
    ("model", "fraction", "expected_model"),
    [
        ("rare", 0.03, "rare"),
        ("rare", 0.9, "rare"),
        ("quantile", 0.2, "quantile"),
        ("background", 0.02, "background"),
        ("peaks", 0.4, "two"),
        ("peaks", 0.1, "rare"),
    ],
)
def test_normalize_markers_named_model_recovers_fraction(model, fraction, expected_model):
    adata = make_adata(CD3=simulate_stain(fraction))
    assumed_fraction = fraction if model in ("rare", "quantile") else None
    cs.pp.normalize_markers(adata, model={"CD3": model}, positive_share=assumed_fraction)
    assert get_gate_table(adata).loc["CD3", "model"] == expected_model
    assert get_calls(adata).mean() == pytest.approx(fraction, abs=0.005)


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_normalize_markers_manual_gate_is_exact(dtype):
    raw, gate = simulate_stain(0.3).astype(dtype), dtype(1234.56)
    raw[:3] = np.nextafter(gate, dtype(0)), gate, np.nextafter(gate, dtype(np.inf))
    adata = make_adata(KI67=raw)
    cs.pp.normalize_markers(adata, gates={"Ki-67": float(gate)})
    np.testing.assert_array_equal(get_calls(adata), raw > gate)


def test_normalize_markers_rejects_log_gates_as_raw():
    adata = make_adata(CD3=simulate_stain(0.3))
    before = adata.copy()
    scimap = pd.DataFrame({"markers": ["CD3"], "image_1": [6.5]})
    with pytest.raises(ValueError, match="gate_scale='log1p'"):
        cs.pp.normalize_markers(adata, gates=scimap)
    assert_same(adata, before)
    cs.pp.normalize_markers(adata, gates=scimap, gate_scale="log1p")
    np.testing.assert_array_equal(get_calls(adata), np.log1p(adata.X[:, 0]) > 6.5)


def test_normalize_markers_batch_table_reproduces_layer(tmp_path):
    adata = make_adata(CD3=np.concatenate([simulate_stain(0.3), 8 * simulate_stain(0.6)]))
    adata.obs["run"] = np.repeat([10, 2], N_CELLS)
    cs.pp.normalize_markers(adata, batch_key="run")
    table = round_trip(adata, tmp_path).uns[KEY]["table"]
    assert dict(zip(table["batch"], table["positive_share"].round(2), strict=True)) == {"10": 0.3, "2": 0.6}
    subset = adata[N_CELLS - 3 : N_CELLS + 3].copy()
    cs.pp.normalize_markers(subset, gates=table, batch_key="run")
    np.testing.assert_allclose(subset.layers[KEY], adata.layers[KEY][N_CELLS - 3 : N_CELLS + 3], atol=1e-6)
    with pytest.raises(ValueError, match="batch_key"):
        cs.pp.normalize_markers(subset, gates=table)


def test_normalize_markers_stored_table_applies_to_other_panel():
    old, new = (
        make_adata(CD3=simulate_stain(0.3), CD8=simulate_stain(0.2)),
        make_adata(CD4=simulate_stain(0.1), cd3=simulate_stain(0, seed=1)),
    )
    cs.pp.normalize_markers(old)
    cs.pp.normalize_markers(new, gates=old.uns[KEY]["table"])
    assert get_gate_table(new)["model"].tolist() == ["valley", "stored"]
    assert_same(*(get_gate_table(a).loc[m, ["gate", "scale"]].astype(float) for a, m in ((old, "CD3"), (new, "cd3"))))


def test_normalize_markers_ignores_lost_and_nonfinite_values():
    clean = make_adata(CD3=simulate_stain(0.3))
    adata = make_adata(CD3=np.concatenate([simulate_stain(0.3), np.zeros(1000), [np.nan, np.inf]]))
    for data in (clean, adata):
        cs.pp.normalize_markers(data)
    assert get_gate_table(adata).loc["CD3", "cutoff"] == pytest.approx(
        get_gate_table(clean).loc["CD3", "cutoff"], abs=0.02
    )
    assert get_gate_table(adata).loc["CD3", "n_lost"] == adata.layers[f"{KEY}_unusable"].nnz == 1000
    np.testing.assert_array_equal(np.isfinite(adata.layers[KEY]), np.isfinite(adata.X))


def test_normalize_markers_subtracted_zeros_are_negative():
    adata = make_adata(CD3=(simulate_stain(0.3) - 256).clip(0))
    cs.pp.normalize_markers(adata)
    assert adata.layers[f"{KEY}_unusable"].nnz == 0
    assert get_gate_table(adata).loc["CD3", "positive_share"] == pytest.approx(0.3, abs=0.01)


def test_normalize_markers_fits_only_masked_cells():
    adata = make_adata(CD3=np.concatenate([simulate_stain(0.3), 50 * simulate_stain(0.3)]))
    subset = adata[:N_CELLS].copy()
    cs.pp.normalize_markers(adata, mask_obs=np.arange(2 * N_CELLS) < N_CELLS)
    cs.pp.normalize_markers(subset)
    assert_same(get_gate_table(adata), get_gate_table(subset))
    assert get_calls(adata)[N_CELLS:].all()


def test_normalize_markers_stores_histogram_and_mixture():
    adata = make_adata(CD3=simulate_stain(0.3))
    cs.pp.normalize_markers(adata, model="two")
    histogram = adata.uns[KEY]["histogram"]
    np.testing.assert_allclose(
        histogram["counts"][0], np.histogram(np.log2(adata.X + 1), histogram["edges"][0])[0], atol=6
    )
    np.testing.assert_allclose(
        [histogram["negative"].sum(), histogram["positive"].sum()], [0.7 * N_CELLS, 0.3 * N_CELLS], rtol=0.01
    )


@pytest.fixture(scope="module")
def rounded():
    adata = cs.datasets.tissue(2500)
    adata.X = adata.X.round()
    adata.X[:20, 8] = 0
    return adata, cs.pp.normalize_markers(adata, n_jobs=1, copy=True)


@pytest.mark.parametrize("storage", [*STORAGES, "backed", "dask"])
def test_normalize_markers_is_invariant_to_storage_and_threads(rounded, storage, tmp_path):
    adata, expected = rounded
    if storage in STORAGES:
        adata = convert_storage(adata, storage)
    elif storage == "backed":
        adata.write_h5ad(tmp_path / "cells.h5ad")
        adata = ad.read_h5ad(tmp_path / "cells.h5ad", backed="r")
    else:
        adata = adata.copy()
        adata.X = pytest.importorskip("dask.array").from_array(adata.X, chunks=(700, -1))
    cs.pp.normalize_markers(adata, n_jobs=2)
    assert_same(dict(adata.uns), dict(expected.uns))
    assert_same(np.asarray(adata.layers[KEY]), expected.layers[KEY])
    cs.tl.mpi(adata)
    assert_same(adata.obs["mpi"], cs.tl.mpi(expected, copy=True).obs["mpi"])


def test_normalize_markers_params_reproduce_call(rounded, tmp_path):
    adata = cs.pp.normalize_markers(rounded[0], gates={"PCNA": 700.5}, model={"p21": "peaks"}, copy=True)
    reapplied = round_trip(adata, tmp_path)
    assert_same(reapplied, adata)
    cs.pp.normalize_markers(reapplied, **reapplied.uns[KEY]["params"])
    assert_same(reapplied, adata)


@pytest.mark.parametrize(
    ("change", "options", "message"),
    [
        (np.log1p, {}, "log-transformed"),
        (lambda x: x - x.mean(), {}, "negative values"),
        (lambda x: x[:3], {}, "3 usable cells"),
        (np.copy, {"gates": {"CD4": 500}}, "Candidates: 'CD3'"),
        (np.copy, {"gates": {"CD3": 500}, "gate_scale": "log1p"}, "too large"),
        (np.copy, {"gates": {"CD3": "high"}}, "must be a number"),
        (np.copy, {"gates": {"CD3": -1}}, "no intensity is negative"),
        (np.copy, {"model": "rare"}, "positive_share"),
        (np.copy, {"batch_key": "run"}, "'run' is not in"),
    ],
)
def test_normalize_markers_invalid_input_raises_without_mutation(change, options, message):
    adata = make_adata(CD3=change(simulate_stain(0.3)))
    before = adata.copy()
    with pytest.raises((ValueError, KeyError, TypeError), match=message):
        cs.pp.normalize_markers(adata, **options)
    assert_same(adata, before)


def test_normalize_markers_two_gaussians_match_scikit_learn(reference):
    expected = pd.read_csv(reference / "expected/proliferation/gmm_exemplar001.csv", index_col=0)
    adata = make_adata(**pd.read_csv(reference / "data/mcmicro_exemplar001_cells.csv.gz")[expected.index])
    cs.pp.normalize_markers(adata, model="two")
    actual = get_gate_table(adata)
    np.testing.assert_allclose(actual[["cutoff", "scale"]], expected[["cutoff", "scale"]], atol=0.01)
    for marker, fit in actual.iterrows():
        x = np.log2(adata[:, marker].X.ravel() + 1)
        low, high = np.percentile(x, [0.1, 99.9])
        x = x[(x > low) & (x < high)]
        density = sum(
            fit[f"weight_{p}"] / fit[f"sd_{p}"] * np.exp(-0.5 * ((x - fit[f"mean_{p}"]) / fit[f"sd_{p}"]) ** 2)
            for p in ("neg", "pos")
        )
        assert np.log(density / np.sqrt(2 * np.pi)).mean() > expected.loc[marker, "mean_loglik"] - 1e-3
