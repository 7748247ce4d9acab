"""Results that were saved in formats 1 and 2 open, plot and project. data/make_stored_results.py made the files."""

import shutil
from pathlib import Path

import anndata as ad
import numpy as np
import pytest

import cytostate as cs
from helpers import assert_same, round_trip

METHODS = ["aanet", "xdec", "titan", "gmdf"]
KEYS_BY_FORMAT = {1: METHODS, 2: [*METHODS, "titan_batches", "meta_programs"]}
parametrize_formats = pytest.mark.parametrize("number", KEYS_BY_FORMAT)
parametrize_results = pytest.mark.parametrize(
    ("number", "key"), [(number, key) for number, keys in KEYS_BY_FORMAT.items() for key in keys]
)


@pytest.fixture(scope="module")
def read_stored(tmp_path_factory):
    directory = tmp_path_factory.mktemp("formats")
    for number in KEYS_BY_FORMAT:
        shutil.unpack_archive(Path(__file__).parent / "data" / f"format_{number}.zip", directory / str(number))
    return lambda name, number=1: ad.read_h5ad(directory / str(number) / f"{name}.h5ad")


@parametrize_results
def test_project_with_stored_model_reproduces_stored_weights(read_stored, number, key):
    cells = read_stored("cells", number)
    saved = cells.uns["new_cells"]
    new = ad.AnnData(saved["counts"], var=cells.var[[]])
    new.obs["group"] = saved["group"]
    cs.tl.project(new, cells, key)
    np.testing.assert_allclose(cs.get.weights(new, key), saved[key], rtol=1e-3, atol=1e-3)


@parametrize_results
def test_stored_components_can_be_read_and_plotted(read_stored, number, key):
    cells = read_stored("cells", number)
    assert cells.uns[key]["format"] == number
    planted = {f"GENE{i}" for i in range(24)}
    assert len(planted & set(cs.get.top_genes(cells, key, 1).iloc[0])) >= 2
    ax = cs.pl.heatmap(cells, key, "type")
    assert set(cs.get.weights(cells, key)) <= {
        text.get_text() for text in [*ax.get_xticklabels(), *ax.get_yticklabels()]
    }
    assert cs.pl.overview(cells, key, basis="spatial").axes


@parametrize_formats
def test_stored_imaging_results_can_be_plotted_and_aggregated(read_stored, number):
    tissue = read_stored("tissue", number)
    for plot in (cs.pl.gates, cs.pl.mpi, cs.pl.cycle_ring, cs.pl.cycle_markers, cs.pl.coherence):
        assert any(ax.has_data() for ax in plot(tissue).figure.axes), plot
    table = cs.get.by_sample(tissue, ["mpi", "ccd_cmd"], "sample")
    np.testing.assert_allclose(table["mpi=proliferative"], tissue.uns["mpi"]["table"]["proliferative"])
    np.testing.assert_allclose(table["ccd_cmd:cfd"], tissue.uns["ccd_cmd"]["coherence"]["cfd"], rtol=1e-5)


@pytest.mark.parametrize("name", ["cells", "tissue"])
def test_format_1_file_survives_round_trip(read_stored, name, tmp_path):
    assert_same(round_trip(read_stored(name), tmp_path), read_stored(name))


@pytest.mark.parametrize("is_concatenated", [False, True])
def test_rerun_on_format_1_result_removes_descendants_and_backs_up_labels(read_stored, is_concatenated):
    tissue = read_stored("tissue")
    tissue.obs.loc[tissue.obs_names[:5], "mpi"] = "arrested"
    tissue.obs["sequencing_run_id"] = "A"
    labels = tissue.obs["mpi"].tolist()
    tissue = ad.concat([tissue[:100], tissue[100:]]) if is_concatenated else tissue
    cs.pp.normalize_markers(tissue)
    assert tissue.obs["mpi_backup"].tolist() == labels
    assert "mpi" not in tissue.obs
    assert "X_mpi" not in tissue.obsm
    assert list(tissue.obs.filter(like="_run_id")) == ["sequencing_run_id", "cytostate_run_id"]


def test_refit_on_concatenated_format_1_result_replaces_it(read_stored):
    cells = read_stored("cells")
    cells = ad.concat([cells[:50], cells[50:]], merge="same")
    cells.obs["titan"] = 0.5
    cs.tl.titan(cells, 2)
    assert cs.get.weights(cells, "titan").shape[1] == 2
    assert (cells.obs["titan"] == 0.5).all()


def test_new_result_beside_format_1_results_is_marked_as_newer(read_stored):
    cells = read_stored("cells")
    cs.tl.to_obs(cells, "titan")
    # Version 0.1 asks for an upgrade only if the number is above 1; it would take the missing `tie` for staleness.
    assert cells.uns["titan_to_obs"]["format"] == 2
    assert cells.uns["titan"]["format"] == 1
