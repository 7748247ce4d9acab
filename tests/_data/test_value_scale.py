import anndata as ad
import numpy as np
import pytest
import scanpy as sc

from cytostate._data.container import Container
from cytostate._data.matrix import read_matrix
from cytostate._errors import ValueScaleError
from helpers import to_dense
from transforms import IRREVERSIBLE, LOG_BASES, UNITS, Pipeline, draw_pipelines, normalize_total, subtract_ambient


@pytest.fixture(scope="module")
def counts(_pbmc):
    return to_dense(_pbmc.X[:300]).astype(np.float64)


def detect_scale(data, **options):
    matrix = read_matrix(Container(data if isinstance(data, ad.AnnData) else ad.AnnData(data)), "anything", **options)
    return matrix.scale, matrix.log_base


def assert_inverted_or_rejected(counts, pipeline):
    """Return whether the matrix was accepted."""
    values = pipeline.transform_counts(counts)
    try:
        matrix = read_matrix(Container(ad.AnnData(values)), "linear")
    except ValueScaleError as error:
        assert "input_scale" in str(error)  # noqa: PT017
        return False
    assert pipeline.unit not in IRREVERSIBLE, pipeline
    np.testing.assert_allclose(matrix.rows.collect(), pipeline.invert_log(values), rtol=2e-5, err_msg=str(pipeline))
    return True


@pytest.mark.parametrize("seed", range(8))
def test_read_matrix_inverts_correctly_or_raises(counts, seed):
    for pipeline in draw_pipelines(seed):
        is_accepted = assert_inverted_or_rejected(counts, pipeline)
        assert is_accepted or pipeline.log or pipeline.unit in IRREVERSIBLE, pipeline


@pytest.mark.parametrize(
    "name",
    ["pbmc3k", "tnbc_wu2021_cid4465", "rnamix_celseq2", "xdec_geo_references", "xdec_liver_brain_lung"],
)
def test_read_matrix_on_real_data_inverts_correctly_or_raises(reference, name):
    counts = to_dense(ad.read_h5ad(reference / f"data/{name}.h5ad").X[:40]).astype(np.float64)
    for pipeline in draw_pipelines(len(name)):
        assert_inverted_or_rejected(counts, pipeline)
    for decimals in (None, 2, 3, 4):
        assert assert_inverted_or_rejected(counts, Pipeline("tpm", "log2", decimals=decimals))


@pytest.mark.parametrize("decimals", [None, 2, 3, 4])
@pytest.mark.parametrize("log", LOG_BASES)
@pytest.mark.parametrize(("unit", "gene_fraction"), [("counts", 0.6), ("cp10k", 0.6), ("cpm", 1), ("tpm", 1)])
def test_detect_scale_finds_log_base_at_any_rounding(counts, unit, gene_fraction, log, decimals):
    values = Pipeline(unit, log, gene_fraction, decimals).transform_counts(counts)
    assert detect_scale(values) == ("log", LOG_BASES[log])


@pytest.mark.parametrize("gene_fraction", [1, 0.6])
@pytest.mark.parametrize("unit", UNITS)
def test_detect_scale_separates_counts_from_normalized_values(counts, unit, gene_fraction):
    expected = "counts" if unit in ("counts", "ambient") else "normalized"
    assert detect_scale(Pipeline(unit, None, gene_fraction).transform_counts(counts)) == (expected, None)


def test_detect_scale_without_exact_evidence_gives_no_base(counts):
    assert detect_scale(Pipeline("tpm", "log2", 0.6).transform_counts(counts)) == ("log", None)
    quantile_normalized = np.sort(np.random.default_rng(0).normal(8, 2, 500).clip(1))[
        np.argsort(counts[:9, :500] + 0.0)
    ]
    assert detect_scale(quantile_normalized) == ("log", None)

    assert detect_scale(np.sqrt(normalize_total(counts))) == ("unknown", None)


def test_detect_scale_separates_small_linear_values_from_logs(counts):
    assert detect_scale(normalize_total(counts, 1)) == ("normalized", None)
    assert detect_scale(subtract_ambient(np.minimum(counts, 15))) == ("counts", None)
    assert detect_scale(np.log10(1 + normalize_total(counts))) == ("log", 10)


def test_detect_scale_uses_masked_out_genes(counts):
    mask = np.arange(counts.shape[1]) < 3
    assert detect_scale(Pipeline("tpm", "log2").transform_counts(counts), mask_var=mask) == ("log", 2)
    assert detect_scale(normalize_total(counts, 1e4), mask_var=mask) == ("normalized", None)


@pytest.mark.parametrize("base", [None, 2, 10])
def test_detect_scale_uses_scanpy_metadata_only_where_it_applies(counts, base):
    linear = Pipeline("fpkm").transform_counts(counts)
    adata = ad.AnnData(linear.copy(), layers={"other": np.log1p(linear)})
    sc.pp.log1p(adata, base=base)
    assert detect_scale(adata) == ("log", base or np.e)
    assert detect_scale(adata, layer="other") == ("log", None)
    sc.pp.scale(adata, zero_center=False)
    assert detect_scale(adata[:100].copy()) == ("unknown", None)
    assert detect_scale(ad.AnnData(linear, uns=adata.uns)) == ("normalized", None)


@pytest.mark.parametrize(
    ("linear", "log"),
    [(Pipeline("counts"), Pipeline("cp10k", "log1p")), (Pipeline("tpm"), Pipeline("fpkm", "log2", decimals=3))],
)
@pytest.mark.parametrize("n_log_rows", [5, 200])
def test_read_matrix_with_linear_and_log_rows_names_first_log_row(counts, linear, log, n_log_rows):
    values = np.vstack([linear.transform_counts(counts)[:-n_log_rows], log.transform_counts(counts)[-n_log_rows:]])
    with pytest.raises(ValueScaleError, match=rf"the first is '{300 - n_log_rows}'.*input_scale"):
        read_matrix(Container(ad.AnnData(values)), "finite")
