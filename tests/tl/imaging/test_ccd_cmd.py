import json

import anndata as ad
import numpy as np
import pandas as pd
import pytest
from scipy.linalg import orthogonal_procrustes

import cytostate as cs
from helpers import STORAGES, assert_same, round_trip

PEAKS = np.arange(10) / 10
NAMES = [f"m{i}" for i in range(10)]
REFERENCE_CASES = ["sim_centred", "sim_offset", "ode_free", "ode_g1_arrest", "tumor4i_untreated_cycling"]
ignore_folding_warning = pytest.mark.filterwarnings("ignore:The published distance folds")


def make_adata(values, names=None, **obs):
    adata = ad.AnnData(values)
    adata.var_names = [f"m{i}" for i in range(values.shape[1])] if names is None else list(names)
    adata.layers["scaled"] = values
    for name, column in obs.items():
        adata.obs[name] = column
    return adata


def simulate_cycle(n=600, offsets=1.5, noise=0.3, seed=0, phase=None):
    rng = np.random.default_rng(seed)
    phase = rng.random(n) if phase is None else phase
    values = np.sqrt(2) * np.cos(2 * np.pi * (phase[:, None] - PEAKS)) + noise * rng.standard_normal((len(phase), 10))
    return make_adata((values + offsets * np.random.default_rng(5).standard_normal(10)).astype(np.float32), phase=phase)


def run_ccd_cmd(adata, **options):
    cs.tl.ccd_cmd(adata, list(adata.var_names), **options)
    return adata.uns["ccd_cmd"]["coherence"]


def compute_dense_mds(values, form="absolute"):
    r = np.corrcoef(values.astype(np.float64))
    kernel = -((1 - (np.abs(r) if form == "absolute" else r)) ** 2) / 8
    kernel -= kernel.mean(axis=0)
    eigenvalues, vectors = np.linalg.eigh(kernel - kernel.mean(axis=1, keepdims=True))
    return vectors[:, [-1, -2]] * np.sqrt(eigenvalues[[-1, -2]])


def assert_same_axes(actual, expected, atol):
    signs = np.sign((actual * expected).sum(axis=0))
    np.testing.assert_allclose(actual * signs, expected, atol=atol)
    return signs


def compute_procrustes_error(actual, expected):
    return np.linalg.norm(actual @ orthogonal_procrustes(actual, expected)[0] - expected) / np.linalg.norm(expected)


def compute_phase_agreement(time, phase):
    return np.exp(2j * np.pi * (np.asarray(time) - np.asarray(phase))).mean()


@ignore_folding_warning
@pytest.mark.parametrize("name", REFERENCE_CASES)
def test_ccd_cmd_matches_reference_output(reference, name):
    directory = reference / "expected/proliferation"
    expected, summary = (
        np.load(directory / f"ccd_{name}.npz"),
        json.loads((directory / "ccd_summary.json").read_text())[name],
    )
    adata = make_adata(expected["X"])
    for ellipse, suffix in ((False, ""), (True, "_axis_ratio")):
        row = run_ccd_cmd(adata, layer="scaled", ellipse=ellipse).iloc[0]
        signs = assert_same_axes(adata.obsm["X_ccd_cmd"], expected["embedding"], 1e-6)
        angle = adata.obs["ccd_cmd_angle"].to_numpy()
        unit_vectors = signs[0] * np.cos(angle) + 1j * signs[1] * np.sin(angle)
        # The authors' angle is ours less a quarter turn.
        angle_error = np.abs(np.angle(unit_vectors / np.exp(1j * (expected[f"angle{suffix}"] + np.pi / 2))))
        assert angle_error.max() < 1e-4
        np.testing.assert_allclose(adata.obs["ccd_cmd_distance"], expected[f"distance{suffix}"], atol=0.01)
        assert row["cfd"] == pytest.approx(summary[f"cfd{suffix}"], abs=0.01)
        assert row["iov"] == pytest.approx(summary[f"iov{suffix}"], abs=0.01)
        if not ellipse:
            ring = [row["center_x"] * signs[0], row["center_y"] * signs[1], row["radius"]]
            np.testing.assert_allclose(ring, expected["circle"], atol=1e-4)
    row = run_ccd_cmd(adata, layer="scaled", form="signed").iloc[0]
    assert_same_axes(adata.obsm["X_ccd_cmd"], expected["embedding_signed"], 1e-6)
    assert [row["cfd"], row["iov"]] == pytest.approx([summary["signed_cfd"], summary["signed_iov"]], abs=0.01)
    row = run_ccd_cmd(adata, layer="scaled", remove_outliers=True).iloc[0]
    dropped = adata.obs["ccd_cmd_time"].isna().to_numpy()
    assert set(np.flatnonzero(dropped)) == set(expected["outliers"])
    assert_same_axes(adata.obsm["X_ccd_cmd"][~dropped], expected["embedding_filtered"], 1e-6)
    assert row["cfd"] == pytest.approx(summary["cfd_filtered"], abs=0.01)


def test_ccd_cmd_landmarks_match_reference_on_real_cells(reference):
    directory = reference / "expected/proliferation"
    expected = np.load(directory / "ccd_tumor4i_all.npz")
    summary = json.loads((directory / "ccd_summary.json").read_text())["tumor4i_all"]
    adata = ad.read_h5ad(reference / "data/breast_tumor_4i_zikry2024.h5ad")[:, expected["markers"]].copy()
    run_ccd_cmd(adata)
    assert_same_axes(adata.obsm["X_ccd_cmd"], expected["embedding"], 1e-4)
    row = run_ccd_cmd(adata, exact=False).iloc[0]
    assert compute_procrustes_error(adata.obsm["X_ccd_cmd"], expected["embedding"]) < 0.03
    assert row["cfd"] == pytest.approx(summary["cfd"], abs=0.5)
    assert row["iov"] == pytest.approx(summary["iov"], abs=0.01)


def test_ccd_cmd_default_markers_order_annotated_phases(reference):
    adata = ad.read_h5ad(reference / "data/breast_tumor_4i_zikry2024.h5ad")
    cs.tl.ccd_cmd(adata, groupby="well", mask_obs=adata.obs["phase"] != "G0")
    assert set(adata.uns["ccd_cmd"]["markers"]) == {"Cdt1", "cycA", "cycB1", "cycD1", "cycE", "p21", "pRB"}
    assert adata.uns["ccd_cmd"]["coherence"]["n_cells"].tolist() == [872, 300, 93]
    cells = adata.obs[adata.obs["well"].astype(str) == "0"]
    g1, s, g2 = (
        np.angle(compute_phase_agreement(cells["ccd_cmd_time"][cells["phase"] == phase], 0)) % (2 * np.pi)
        for phase in ("G1", "S", "G2M")
    )
    assert g1 < s < g2


@ignore_folding_warning
@pytest.mark.parametrize("form", ["absolute", "signed"])
@pytest.mark.parametrize("n", [120, 500])
def test_ccd_cmd_equals_dense_mds(form, n):
    adata = simulate_cycle(n, offsets=0.5)
    run_ccd_cmd(adata, form=form)
    assert_same_axes(adata.obsm["X_ccd_cmd"], compute_dense_mds(adata.X, form), 1e-5)


def test_ccd_cmd_converges_with_close_eigenvalues():
    adata = make_adata(np.random.default_rng(0).standard_normal((1200, 10), dtype=np.float32))
    run_ccd_cmd(adata)
    assert_same_axes(adata.obsm["X_ccd_cmd"], compute_dense_mds(adata.X), 1e-4)


@ignore_folding_warning
def test_ccd_cmd_landmarks_approximate_exact_embedding():
    adata = simulate_cycle(2500, offsets=0.7)
    exact, embedding, time = run_ccd_cmd(adata).iloc[0], adata.obsm["X_ccd_cmd"], adata.obs["ccd_cmd_time"]
    approximate = run_ccd_cmd(adata, exact=False).iloc[0]
    assert 0 < compute_procrustes_error(adata.obsm["X_ccd_cmd"], embedding) < 0.01
    assert approximate["cfd"] == pytest.approx(exact["cfd"], abs=0.5)
    assert approximate["iov"] == pytest.approx(exact["iov"], abs=0.01)
    assert compute_phase_agreement(adata.obs["ccd_cmd_time"], time).real > 0.9999


def test_ccd_cmd_folded_ring_gives_correct_pseudotime():
    adata = simulate_cycle(1500, offsets=0)
    with pytest.warns(UserWarning, match="folds the cycle"):
        row = run_ccd_cmd(adata, peaks={"m1": 0.1, "m4": 0.4, "m7": 0.7}).iloc[0]
    assert row["folded"]
    assert row["oriented"]
    assert compute_phase_agreement(adata.obs["ccd_cmd_time"], adata.obs["phase"]).real > 0.98
    assert adata.obs["ccd_cmd_time"].between(0, 1, inclusive="left").all()
    assert abs(compute_phase_agreement(adata.obs["ccd_cmd_angle"] / (2 * np.pi), adata.obs["phase"])) < 0.1


@pytest.mark.parametrize("peaks", [None, {"m1": 0.1}, {"m1": 0.1, "m6": 0.6}])
def test_ccd_cmd_uninformative_peaks_give_unoriented_time(peaks):
    assert not run_ccd_cmd(simulate_cycle(), peaks=peaks)["oriented"].any()


def test_ccd_cmd_classifies_simulated_groups():
    rng = np.random.default_rng(1)
    parts = {
        "free": simulate_cycle(),
        "arrested": simulate_cycle(phase=np.where(rng.random(600) < 0.6, 0.3 + 0.1 * rng.random(600), rng.random(600))),
        "noise": make_adata(rng.standard_normal((600, 10), dtype=np.float32)),
        "same": make_adata(np.tile(np.linspace(-1, 1, 10, dtype=np.float32), (300, 1))),
        "tiny/2": simulate_cycle(30),
    }
    adata = ad.concat(parts, label="kind", index_unique="-")
    table = run_ccd_cmd(adata, groupby="kind").set_index("kind")
    assert table["coherence"].drop("noise").tolist() == ["coherent", "skewed", "no variation", "too few cells"]
    assert table.loc["noise", "coherence"] != "coherent"
    assert run_ccd_cmd(parts["free"], cfd_threshold=10)["coherence"][0] == "non-canonical"
    assert table["n_cells"].tolist() == [600, 600, 600, 300, 30]
    assert table.loc["free", "eigenvalue_ratio"] < 0.2 < 0.8 < table.loc["noise", "eigenvalue_ratio"]
    assert table.loc["noise", "time_variance_explained"] < 0.3 < 0.8 < table.loc["free", "time_variance_explained"]
    assert adata.obs["ccd_cmd_time"].isna().sum() == 330
    assert run_ccd_cmd(parts["arrested"])["cfd"][0] == table.loc["arrested", "cfd"]


@pytest.mark.parametrize("exact", [True, False])
def test_ccd_cmd_joint_embedding_equals_pooled(exact):
    adata = simulate_cycle(900)
    adata.obs["half"] = np.where(adata.obs["phase"] < 0.5, "early", "late")
    pooled, embedding = run_ccd_cmd(adata, exact=exact).iloc[0], adata.obsm["X_ccd_cmd"]
    joint = run_ccd_cmd(adata, groupby="half", joint=True, exact=exact)
    np.testing.assert_array_equal(adata.obsm["X_ccd_cmd"], embedding)
    assert np.average(joint["cfd"], weights=joint["n_cells"]) == pytest.approx(pooled["cfd"])
    assert joint["coherence"].tolist() == ["skewed", "skewed"]
    run_ccd_cmd(adata, groupby="half", exact=exact)
    late = (adata.obs["half"] == "late").to_numpy()
    assert_same_axes(adata.obsm["X_ccd_cmd"][late], compute_dense_mds(adata.X[late]), 1e-3)


def test_ccd_cmd_bootstrap_matches_sampling_variance():
    def simulate_sample(seed):
        return simulate_cycle(400, seed=seed, phase=np.random.default_rng(seed + 99).beta(1.5, 2, 400))

    row = run_ccd_cmd(simulate_sample(0), n_bootstrap=200).iloc[0]
    repeats = pd.concat([run_ccd_cmd(simulate_sample(seed)) for seed in range(40)])
    for name in ("cfd", "iov"):
        assert row[f"{name}_low"] < row[name] < row[f"{name}_high"]
        assert row[f"{name}_high"] - row[f"{name}_low"] == pytest.approx(3.92 * repeats[name].std(), rel=0.4)


def test_ccd_cmd_windows_detect_skewed_region():
    rng = np.random.default_rng(2)
    points = rng.random((1600, 2)) * [200, 100]
    adata = simulate_cycle(phase=np.where(points[:, 0] < 100, 1, 0.3) * rng.random(1600))
    points[0] = 950
    adata.obsm["spatial"], adata.obs["sample"] = points, np.tile(["a", "b"], 800)
    run_ccd_cmd(adata, window_size=100)
    windows = adata.uns["ccd_cmd"]["windows"]
    assert windows[["sample", "x", "coherence"]].to_numpy().tolist() == [
        ["a", 50, "coherent"],
        ["a", 150, "skewed"],
        ["a", 950, "too few cells"],
        ["b", 50, "coherent"],
        ["b", 150, "skewed"],
    ]
    np.testing.assert_array_equal(adata.obs["ccd_cmd_window_iov"][1:] > 0.62, points[1:, 0] >= 100)


def test_ccd_cmd_excludes_nonfinite_and_constant_cells():
    adata = simulate_cycle()
    adata.X[0, 3], adata.X[1], adata.X[2], adata.X[3, 0] = np.nan, 0, 0.1, np.inf
    remaining = adata[4:].copy()
    assert run_ccd_cmd(adata)["n_left_out"][0] == 4
    run_ccd_cmd(remaining)
    assert np.isnan(adata.obsm["X_ccd_cmd"][:4]).all()
    np.testing.assert_array_equal(adata.obsm["X_ccd_cmd"][4:], remaining.obsm["X_ccd_cmd"])


def test_ccd_cmd_is_permutation_equivariant():
    adata = simulate_cycle()
    shuffled = adata[np.random.default_rng(0).permutation(600)].copy()
    run_ccd_cmd(adata), run_ccd_cmd(shuffled)
    np.testing.assert_allclose(shuffled[adata.obs_names].obsm["X_ccd_cmd"], adata.obsm["X_ccd_cmd"], atol=1e-5)
    assert (
        compute_phase_agreement(shuffled.obs["ccd_cmd_time"][adata.obs_names], adata.obs["ccd_cmd_time"]).real > 0.9999
    )


@pytest.mark.parametrize("exact", [True, False])
def test_ccd_cmd_is_invariant_to_threads_and_storage(exact, tmp_path):
    import dask.array as da

    values = np.round(10 * simulate_cycle(1200).X + 100)
    first = make_adata(values)
    options = {"exact": exact, "layer": "scaled", "n_bootstrap": 4}
    run_ccd_cmd(first, n_jobs=1, **options)
    for convert in [*(STORAGES.values() if exact else ()), lambda x: da.from_array(x, chunks=(500, 10))]:
        other = make_adata(convert(values))
        run_ccd_cmd(other, n_jobs=2, **options)
        assert_same([first.obsm["X_ccd_cmd"]], [other.obsm["X_ccd_cmd"]], atol=1e-6)
        assert_same(first.uns, other.uns, atol=1e-4)


def test_ccd_cmd_supports_backed_mudata_and_round_trip(tmp_path):
    from mudata import MuData

    adata = simulate_cycle()
    adata.obs["dose"], adata.obsm["spatial"] = np.repeat([0, 10, 100], [300, 290, 10]), adata.X[:, :2].copy()
    adata.write_h5ad(tmp_path / "cells.h5ad")
    backed, mdata = ad.read_h5ad(tmp_path / "cells.h5ad", backed="r"), MuData({"protein": adata.copy()})
    run_ccd_cmd(adata, groupby="dose", window_size=5, n_bootstrap=3, peaks={"m1": 0.1})
    assert_same(round_trip(adata, tmp_path), adata)
    run_ccd_cmd(backed, groupby="dose", peaks={"m1": 0.1})
    cs.tl.ccd_cmd(mdata, NAMES, groupby="dose", peaks={"m1": 0.1})
    for other in (backed, mdata["protein"]):
        assert_same(other.obs["ccd_cmd_time"], adata.obs["ccd_cmd_time"])
    backed.file.close()


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"markers": None}, KeyError, "Candidates: 'm0'"),
        ({"markers": NAMES[:3]}, ValueError, "from 4 to 50"),
        ({"markers": [*NAMES, "Ki67"]}, KeyError, "no marker like 'Ki67'"),
        ({"min_cells": 601}, ValueError, "Too few cells"),
        ({"groupby": "gap"}, ValueError, "missing for 1 obs"),
        ({"peaks": {"m1": 90}}, ValueError, "from 0 to 1"),
        ({"window_size": 10}, KeyError, "spatial_key"),
        ({"form": "abs"}, ValueError, "form must be one of"),
        ({"cfd_threshold": np.nan}, ValueError, "above 0"),
        ({"layer": "same"}, ValueError, "form no ring"),
        ({"layer": "same", "exact": False}, ValueError, "form no ring"),
    ],
)
def test_ccd_cmd_invalid_input_raises_without_mutation(options, error, message):
    adata = simulate_cycle()
    adata.obs["gap"] = pd.Categorical([None] + ["a"] * 599)
    adata.layers["same"] = np.tile(adata.X[:2], (300, 1))
    before = adata.copy()
    with pytest.raises(error, match=message):
        cs.tl.ccd_cmd(adata, **{"markers": NAMES} | options)
    assert_same(adata, before)


def test_ccd_cmd_is_independent_of_gates_gain_and_offset():
    adata = cs.datasets.tissue(2000)
    rescaled, gated = adata.copy(), cs.pp.normalize_markers(adata, gates={"CyclinA2": 1e5}, copy=True)
    rescaled.X = 0.01 * adata.X + 7
    for data in (adata, rescaled, gated):
        cs.tl.ccd_cmd(data, mask_obs=adata.obs["true_state"] == "proliferative")
        np.testing.assert_allclose(data.obsm["X_ccd_cmd"], adata.obsm["X_ccd_cmd"], atol=1e-4)
        assert data.uns["ccd_cmd"]["coherence"]["coherence"].tolist() == ["coherent"]


def test_ccd_cmd_cycling_rpe_cells_are_coherent(reference):
    adata = ad.read_h5ad(reference / "validation/imaging/rpe_4i.h5ad")
    cs.tl.ccd_cmd(adata, mask_obs=adata.obs["phase"] == "G1")
    assert adata.uns["ccd_cmd"]["coherence"]["coherence"][0] != "coherent"
    cs.tl.ccd_cmd(adata, mask_obs=adata.obs["phase"] != "G0")
    assert adata.uns["ccd_cmd"]["coherence"]["coherence"][0] == "coherent"
    assert adata.obs["ccd_cmd_time"].corr(adata.obs["age"], method="spearman") > 0.81


def test_ccd_cmd_selects_proliferative_cells():
    adata = cs.datasets.tissue(4000)
    cs.pp.normalize_markers(adata)
    cs.tl.mpi(adata)
    cycling = (adata.obs["mpi"] == "proliferative").to_numpy()
    adata.obs["part"] = np.where(cycling, adata.obs["sample"], "resting")
    cs.tl.ccd_cmd(adata, groupby="part", joint=True, n_bootstrap=5)
    table = adata.uns["ccd_cmd"]["coherence"]
    assert table.loc[0, ["group", "n_cells", "coherence"]].tolist() == ["resting", 0, "too few cells"]
    assert table["iov_high"].notna().tolist() == [False, True, True, True]
    np.testing.assert_array_equal(adata.obs["ccd_cmd_time"].notna(), cycling)
    cells = adata.obs.dropna(subset=["ccd_cmd_time", "true_phase"])
    assert compute_phase_agreement(cells["ccd_cmd_time"], cells["true_phase"]).real > 0.9
    cs.tl.mpi(adata, arrest_threshold=0.25)
    assert "ccd_cmd_time" not in adata.obs
    cs.tl.ccd_cmd(adata, proliferative_only=False)
    assert adata.obs["ccd_cmd_time"].notna().all()
