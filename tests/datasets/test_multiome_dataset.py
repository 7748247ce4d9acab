import numpy as np
import pytest

import cytostate as cs
from helpers import assert_same, round_trip


def test_multiome_topics_follow_time_courses():
    data = cs.datasets.multiome(600)
    course = data["rna"].obsm["true_weights"].groupby(data.obs["hours"], observed=True).mean()
    assert course.loc[0, "early"] < 0.05 < 0.3 < course.loc[3, "early"]
    assert course.loc[3, "late"] < 0.05 < 0.2 < course.loc[48, "late"]
    assert data.obs.groupby("hours", observed=True)["sample"].nunique().tolist() == [3] * 4


def test_multiome_only_promoter_peaks_correlate_with_topic():
    data = cs.datasets.multiome(600)
    cs.tl.nearest_genes(data, data["rna"].var, mod="atac")
    genes, peaks = data.uns["gene_sets"]["late"], data["atac"].var
    near, promoter = peaks["nearest_genes"].isin(genes), peaks["nearest_genes_distance"] == 0

    def correlate_with_topic(counts):
        return np.corrcoef(counts.to_df().sum(axis=1), data["rna"].obsm["true_weights"]["late"])[0, 1]

    assert correlate_with_topic(data["rna"][:, genes]) > 0.6
    assert correlate_with_topic(data["atac"][:, near & promoter]) > 0.6
    assert abs(correlate_with_topic(data["atac"][:, near & ~promoter])) < 0.15


def test_multiome_round_trips_and_validates_n_cells(tmp_path):
    data = cs.datasets.multiome(12)
    assert_same(round_trip(data, tmp_path, "h5mu"), data)
    with pytest.raises(ValueError, match="at least 12"):
        cs.datasets.multiome(11)
