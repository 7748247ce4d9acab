import anndata as ad
import numpy as np
import pytest
import scanpy as sc

import cytostate as cs
from cytostate._data.container import Container
from cytostate._data.matrix import read_matrix
from cytostate._data.normalization import convert_to_normalization, describe_normalization
from cytostate._errors import ValueScaleError
from helpers import to_dense
from transforms import Pipeline, divide_by_length, normalize_total


def log_normalize(counts, target_sum, base=None):
    adata = ad.AnnData(counts.X.copy(), obs={"total_counts": counts.X.sum(axis=1).A1}, var=counts.var[[]])
    sc.pp.normalize_total(adata, target_sum=target_sum)
    sc.pp.log1p(adata, base=base)
    return adata


def read_values(data, **options):
    return read_matrix(Container(data if isinstance(data, ad.AnnData) else ad.AnnData(data)), "finite", **options)


@pytest.mark.parametrize("base", [None, 2])
@pytest.mark.parametrize("target_sum", [777.5, 1e4, 1e6])
def test_describe_normalization_recovers_target_sum_after_gene_filter(pbmc, target_sum, base):
    normalization = describe_normalization(read_values(log_normalize(pbmc, target_sum, base)[:, :300].copy()))
    assert normalization.target_sum == pytest.approx(target_sum, rel=1e-5)


def test_describe_normalization_without_evidence_has_no_target_sum(pbmc):
    for pipeline in (Pipeline("counts", "log1p"), Pipeline("fpkm"), Pipeline("cp10k", "log1p", 0.6, 2)):
        assert describe_normalization(read_values(pipeline.transform_counts(to_dense(pbmc.X)))).target_sum is None


@pytest.mark.parametrize("scale", [False, True])
def test_project_converts_other_normalizations_for_model_on_gene_subset(pbmc, scale):
    model = log_normalize(pbmc, 1e4)[:, :400].copy()
    if scale:
        model.X = model.X.toarray()
        sc.pp.scale(model, max_value=10)
    sc.pp.pca(model, 10)
    cs.tl.aanet(model, 3, model="linear", covariates=None)
    linear = ad.AnnData(normalize_total(to_dense(pbmc.X)), var=pbmc.var[[]])
    subset = log_normalize(pbmc, 5000)[:, :400].copy()
    for query in (pbmc, linear, log_normalize(pbmc, None), log_normalize(pbmc, 1e6, 2), subset):
        weights = cs.tl.project(query, model, "aanet", copy=True).obsm["X_aanet"]
        np.testing.assert_allclose(weights, model.obsm["X_aanet"], atol=2e-3)


def test_convert_to_normalization_without_target_sum_checks_expression_level(pbmc):
    tpm, columns = normalize_total(divide_by_length(to_dense(pbmc.X)))[:, :500], np.arange(500)
    model = describe_normalization(read_values(np.log2(1 + tpm / 10)))
    same, other = read_values(np.log2(1 + tpm[:50] / 10)), read_values(np.log2(1 + tpm))
    assert convert_to_normalization(same, columns, model, "auto") is same.rows
    with pytest.raises(ValueScaleError, match=r"10 times as high.*input_scale"):
        convert_to_normalization(other, columns, model, "auto")
    assert convert_to_normalization(other, columns, model, "log2") is other.rows
    with pytest.raises(ValueScaleError, match="cannot be converted"):
        convert_to_normalization(read_values(pbmc), columns, model, "auto")
