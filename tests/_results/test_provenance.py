"""Refits keep the user's fields and leave no stale ones, also after editing, subsetting and concatenation."""

import anndata as ad
import numpy as np
import pandas as pd
import pytest
from scipy import sparse

import cytostate as cs
from cytostate._results.checksums import compute_checksums
from helpers import round_trip


@pytest.fixture
def tissue():
    data = cs.datasets.tissue(600)
    cs.pp.segmentation_qc(data, min_solidity=0.9)
    cs.pp.normalize_markers(data)
    cs.tl.lineage(data)
    cs.tl.mpi(data)
    return data


@pytest.fixture
def cells():
    return cs.datasets.tumours(n_tumours=4, n_cells=40, n_genes=350)


def fit_and_label(data, n_topics=3):
    cs.tl.titan(data, n_topics)
    cs.tl.assign(data, "titan")
    cs.tl.to_obs(data, "titan")
    return data


def split_by_group(data):
    return [data[data.obs["group"] == group].copy() for group in "AB"]


def test_pipeline_adds_one_run_id_column(tissue):
    cs.tl.smooth_labels(tissue, "lineage")
    cs.tl.distance_to(tissue, "mpi", "proliferative")
    cs.tl.ripley(tissue, "lineage", n_permutations=0)
    assert list(tissue.obs.filter(regex="_id$")) == ["cytostate_run_id"]


@pytest.mark.parametrize("is_concatenated", [False, True])
@pytest.mark.parametrize("rerun", [cs.pp.normalize_markers, cs.tl.lineage])
def test_rerun_backs_up_edited_labels(tissue, rerun, is_concatenated):
    # One cell gets another valid label, which the categories cannot reveal.
    tissue.obs.loc[tissue.obs_names[7], "lineage"] = next(
        c for c in tissue.obs["lineage"] if c != tissue.obs["lineage"].iloc[7]
    )
    expected = tissue.obs["lineage"].tolist()
    tissue = ad.concat([tissue[:200], tissue[200:]], index_unique="-") if is_concatenated else tissue
    with pytest.warns(UserWarning, match="'lineage'.*edited.*'lineage_backup'"):
        rerun(tissue)
    assert tissue.obs["lineage_backup"].tolist() == expected
    assert list(tissue.obs.filter(like="backup")) == ["lineage_backup"]
    assert "mpi" not in tissue.obs


def test_rerun_backs_up_edited_layer_and_boolean_column(tissue):
    tissue.layers["markers_normalized"][:, 3] += 1
    tissue.obs["segmentation_qc"] &= np.arange(tissue.n_obs) > 50
    layer, passed = tissue.layers["markers_normalized"].copy(), tissue.obs["segmentation_qc"].copy()
    tissue.obs["segmentation_qc_backup"] = "user"
    with pytest.warns(UserWarning, match="was edited"):
        cs.pp.segmentation_qc(tissue, min_solidity=0.9)
    np.testing.assert_array_equal(tissue.layers["markers_normalized_backup"], layer)
    assert tissue.obs["segmentation_qc_backup_2"].equals(passed)
    assert (tissue.obs["segmentation_qc_backup"] == "user").all()


@pytest.mark.filterwarnings("ignore::FutureWarning")
def test_rerun_after_concat_on_disk_of_different_histories_makes_no_backup(tissue, tmp_path):
    parts = [tissue[:300].copy(), cs.tl.distance_to(tissue[300:], "mpi", "proliferative", copy=True)]
    for index, part in enumerate(parts):
        part.write_h5ad(tmp_path / f"{index}.h5ad")
    ad.experimental.concat_on_disk([tmp_path / "0.h5ad", tmp_path / "1.h5ad"], tmp_path / "joined.h5ad")
    joined = ad.read_h5ad(tmp_path / "joined.h5ad")
    cs.pp.normalize_markers(joined)
    assert not list(joined.obs.filter(regex="backup|^mpi|^lineage"))


def test_rerun_after_gene_subset_makes_no_backup(tissue):
    subset = tissue[::-2, :-1].copy()
    cs.pp.normalize_markers(subset)
    assert not [name for name in [*subset.obs, *filter(None, subset.layers)] if "backup" in name]


def test_rerun_after_outer_join_backs_up_user_column_of_other_part(tissue):
    other = cs.pp.normalize_markers(cs.datasets.tissue(600, rng=1), copy=True)
    unlabelled_join = ad.concat([tissue, other], join="outer", index_unique="-")
    cs.pp.normalize_markers(unlabelled_join)
    assert not list(unlabelled_join.obs.filter(like="lineage_backup"))
    other.obs["lineage"] = pd.Categorical(["user"] * other.n_obs)
    joined = ad.concat([tissue, other], join="outer", index_unique="-")
    with pytest.warns(UserWarning, match="lineage_backup"):
        cs.pp.normalize_markers(joined)
    assert (joined.obs["lineage_backup"] == "user").sum() == other.n_obs


@pytest.mark.parametrize("uns_merge", [None, "same", "first"])
def test_refit_after_concat_removes_stale_labels(cells, uns_merge):
    user_columns = list(cells.obs)
    parts = split_by_group(fit_and_label(cells))
    cs.tl.assign(parts[0], "titan", threshold=1.0)
    joined = ad.concat(parts, uns_merge=uns_merge)
    cs.tl.titan(joined, 4)
    assert list(joined.obs) == [*user_columns, "titan_fit_id", "cytostate_run_id"]
    cs.tl.assign(joined, "titan")
    assert "Topic_4" in joined.obs["titan"].cat.categories


@pytest.mark.parametrize("join", ["inner", "outer"])
def test_refit_after_concat_of_different_topic_counts_makes_no_backup(cells, join):
    parts = [fit_and_label(part, n_topics) for part, n_topics in zip(split_by_group(cells), (3, 4), strict=True)]
    joined = ad.concat(parts, join=join)
    cs.tl.titan(joined, 2)
    assert not [name for name in [*joined.obs, *joined.obsm] if "backup" in name]


def test_rerun_backs_up_only_edited_obsm_table(cells, tmp_path):
    genes = cells.var_names[:2]
    cs.pp.magic(cells, genes=genes, n_pcs=5)
    cells = round_trip(cells[::2].copy(), tmp_path)
    cs.pp.magic(cells, genes=genes, n_pcs=4)
    cells.obsm["magic"]["note"] = "user"
    with pytest.warns(UserWarning, match="'magic_backup'"):
        cs.pp.magic(cells, genes=genes, n_pcs=5)
    assert [name for name in cells.obsm if "backup" in name] == ["magic_backup"]
    assert (cells.obsm["magic_backup"]["note"] == "user").all()


def test_rerun_backs_up_only_edited_var_column(tmp_path):
    peaks = ad.AnnData(np.ones((2, 4)), var=pd.DataFrame(index=[f"chr1:{i}000-{i}500" for i in range(1, 5)]))
    genes = pd.DataFrame({"chrom": "chr1", "start": [900, 3900], "end": [1200, 4200]}, index=["A", "B"])
    cs.tl.nearest_genes(peaks, genes)
    peaks = round_trip(peaks[:, [3, 0, 1]].copy(), tmp_path)
    cs.tl.nearest_genes(peaks, genes.set_axis(["C", "D"]))
    peaks.var.loc["chr1:2000-2500", "nearest_genes"] = "D"
    with pytest.warns(UserWarning, match="'nearest_genes_backup'"):
        cs.tl.nearest_genes(peaks, genes)
    assert list(peaks.var.filter(like="backup")) == ["nearest_genes_backup"]
    assert peaks.var["nearest_genes_backup"].tolist() == ["D", "C", "D"]


def test_rerun_after_csv_round_trip_of_obs_makes_no_backup(tissue, tmp_path):
    tissue.obs.to_csv(tmp_path / "obs.csv")
    tissue.obs = pd.read_csv(tmp_path / "obs.csv", index_col=0).set_axis(tissue.obs_names)
    cs.pp.normalize_markers(tissue)
    assert not list(tissue.obs.filter(like="backup"))


def test_refit_after_concat_keeps_user_fields_named_after_key(cells):
    parts = split_by_group(cells)
    for part in parts:
        cs.tl.titan(part, 3)
        part.layers["titan"], part.obs["titan"], part.obs["titan_note"] = part.X.copy(), "uncommitted", 1.0
    joined = ad.concat(parts)
    cs.tl.titan(joined, 3)
    assert "titan" in joined.layers
    assert {"titan", "titan_note"} <= set(joined.obs)


def test_refit_keeps_table_that_user_copied_to_other_key(cells):
    cs.tl.titan(cells, 3)
    cs.tl.associate(cells, "titan", "group", sample_key="tumour")
    cells.uns["first_attempt"] = cells.uns["associate"]
    cs.tl.titan(cells, 4)
    assert "associate" not in cells.uns
    assert len(cells.uns["first_attempt"]["table"]) == 3


@pytest.mark.parametrize("key", ["obs:titan", "titan=Topic_1", "titan_Topic_1"])
def test_by_sample_raises_on_columns_of_separate_fits(cells, key):
    joined = ad.concat([fit_and_label(part) for part in split_by_group(cells)])
    with pytest.raises(ValueError, match="separate fits of 'titan'"):
        cs.get.by_sample(joined, key, "tumour")
    expected = cs.get.by_sample(fit_and_label(cells), key, "tumour")
    pd.testing.assert_frame_equal(cs.get.by_sample(ad.concat(split_by_group(cells)), key, "tumour"), expected)


@pytest.mark.parametrize("key", ["titan", "titan:Topic_1", "Topic_1"])
def test_by_sample_after_concat_names_dropped_uns(cells, key):
    with pytest.raises(KeyError, match=r"anndata\.concat"):
        cs.get.by_sample(ad.concat(split_by_group(fit_and_label(cells))), key, "tumour")


@pytest.mark.parametrize("uns_merge", ["same", "first"])
def test_signature_scores_centred_on_different_cells_are_not_one_run(cells, uns_merge):
    signature, parts = {"program": list(cells.var_names[:10])}, split_by_group(cells)
    for data in (cells, *parts):
        cs.tl.overall_expression(data, signature)
    with pytest.raises(ValueError, match="stale"):
        cs.get.by_sample(ad.concat(parts, uns_merge=uns_merge), "overall_expression", "tumour")
    rejoined = ad.concat(split_by_group(cells), uns_merge=uns_merge)
    assert len(cs.get.by_sample(rejoined, "overall_expression", "tumour")) == 4


def test_projections_of_different_kinds_are_not_one_run(cells):
    cs.tl.titan(cells, 3)
    first, second = split_by_group(cs.datasets.tumours(n_tumours=4, n_cells=40, n_genes=350))
    cs.tl.project(first, cells, "titan")
    same_kind, other_kind = (
        cs.tl.project(second, cells, "titan", method=m, copy=True) for m in ("fold_in", "module_score")
    )
    assert len(cs.get.weights(ad.concat([first, same_kind], uns_merge="first"), "titan")) == cells.n_obs
    with pytest.raises(ValueError, match="stale"):
        cs.get.weights(ad.concat([first, other_kind], uns_merge="first"), "titan")


def test_pseudobulk_omits_provenance_of_cells(cells):
    bulk = cs.pp.pseudobulk(fit_and_label(cells), "tumour")
    assert not list(bulk.obs.filter(regex="_id$"))


def test_compute_checksums_is_independent_of_storage_type():
    matrix = np.array([[0, 1.5, np.nan], [2, 0, 0]], dtype=np.float32)
    labels, flags = pd.Series(["a", None]), pd.Series([True, False])
    for first, second in [
        (matrix, sparse.csc_array(matrix.astype(np.float64))),
        (labels, labels.astype(pd.CategoricalDtype(["b", "a"]))),
        (flags, flags.astype("boolean")),
        (pd.Series([1, 2], dtype=np.int16), pd.Series([1.0, 2.0])),
    ]:
        checksums = compute_checksums(first, 2)
        np.testing.assert_array_equal(checksums, compute_checksums(second, 2))
        assert checksums[0] != checksums[1]
