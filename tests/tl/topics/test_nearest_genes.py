import anndata as ad
import numpy as np
import pandas as pd
import pytest

import cytostate as cs
from helpers import assert_same, round_trip


def make_peaks(names):
    return ad.AnnData(np.zeros((1, len(names))), var=pd.DataFrame(index=names))


@pytest.mark.parametrize("stranded", [False, True])
def test_nearest_genes_matches_brute_force(stranded):
    rng = np.random.default_rng(0)
    starts, first = rng.choice(10**5, (400, 1), replace=False), rng.integers(5000, 90_000, 40)
    last, minus = first + rng.geometric(1 / 2000, 40), rng.random(40) < 0.5
    genes = pd.DataFrame({"chrom": "chr2", "start": first, "end": last, "name": np.arange(40).astype(str)})
    if stranded:
        genes["strand"] = np.where(minus, "-", "+")
        first = last = np.where(minus, last, first)
    peaks = make_peaks([f"chr2:{start}-{start + 300}" for start in starts.ravel()])
    cs.tl.nearest_genes(peaks, genes)
    distances = np.maximum(np.maximum(first - starts - 300, starts - last), 0)
    np.testing.assert_array_equal(peaks.var["nearest_genes_distance"], distances.min(axis=1))
    np.testing.assert_array_equal(
        distances[np.arange(400), peaks.var["nearest_genes"].astype(int)], distances.min(axis=1)
    )


def test_nearest_genes_accepts_name_variants_and_max_distance(tmp_path):
    peaks = make_peaks(["chr1-100-200", "chrM_5_10", "chrUn_KI270302v1:1-9", "chr1:90000-90100", "chrX:700-800"])
    genes = pd.DataFrame(
        {
            "chromosome_name": [1, "MT", "X", "X", None],
            "start_position": [300, 1, 100, 650, 5],
            "end_position": [900, 50, 600, 660, 9],
            "Strand": [1, 1, -1, 1, 1],
            "external_gene_name": ["A", "MT-B", "C", "", "D"],
        }
    )
    cs.tl.nearest_genes(peaks, genes, max_distance=1000)
    assert peaks.var["nearest_genes"].dropna().tolist() == ["A", "MT-B", "C"]
    np.testing.assert_array_equal(peaks.var["nearest_genes_distance"], [100, 4, np.nan, np.nan, 100])
    assert_same(round_trip(peaks, tmp_path), peaks)


def test_nearest_genes_ignores_gtf_exons():
    rows = [("gene", 1000, 9000, "A"), ("exon", 1000, 1200, "A"), ("exon", 8000, 9000, "A"), ("gene", 9500, 9900, "B")]
    gtf = pd.DataFrame(rows, columns=["feature", "start", "end", "gene_name"]).assign(seqname="1", strand="+")
    assert cs.tl.nearest_genes(make_peaks(["chr1:7900-8100"]), gtf, copy=True).var["nearest_genes"].item() == "B"
    with pytest.raises(ValueError, match="genes or transcripts"):
        cs.tl.nearest_genes(make_peaks(["chr1:7900-8100"]), gtf.query("feature == 'exon'"))


@pytest.mark.parametrize(
    "columns",
    [
        ["Gene stable ID", "Chromosome/scaffold name", "Gene start (bp)", "Gene end (bp)", "Gene name"],
        ["name", "#chrom", "txStart", "txEnd", "name2"],
    ],
)
def test_nearest_genes_accepts_biomart_and_ucsc_columns(columns):
    genes = pd.DataFrame([["id", "1", 5, 9, "A"]], columns=columns)
    assert cs.tl.nearest_genes(make_peaks(["chr1:1-2"]), genes, copy=True).var["nearest_genes"].item() == "A"


def test_nearest_genes_raises_on_invalid_input():
    genes = pd.DataFrame({"chrom": ["1"], "start": [1], "end": [9]}, index=["A"])
    for name, table, message in [
        ("CD4", genes, "not named as peaks"),
        ("NC_000001.11:1-2", genes, "same names for chromosomes"),
        ("chr1:1-2", genes.drop(columns="end"), "needs chrom, start and end"),
        ("chr1:1-2", genes.reset_index(drop=True), "has no names"),
        ("chr1:1-2", genes.assign(start=10), "start after they end"),
    ]:
        with pytest.raises((ValueError, KeyError), match=message):
            cs.tl.nearest_genes(make_peaks([name]), table)


def test_nearest_genes_gff3_uses_gene_rows_of_every_type():
    types, names = ["chromosome", "gene", "mRNA", "ncRNA_gene", "exon"], ["1", "TP53", "TP53-201", "MALAT1", "E1"]
    starts = [1, 1000, 950, 50_000, 49_950]
    genes = pd.DataFrame({"seqid": "1", "type": types, "start": starts, "end": 60_000, "strand": "+", "Name": names})
    peaks = make_peaks(["chr1:900-960", "chr1:49900-49960"])
    cs.tl.nearest_genes(peaks, genes)
    assert peaks.var["nearest_genes"].tolist() == ["TP53", "MALAT1"]
