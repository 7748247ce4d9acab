import datetime
import gzip

import numpy as np
import pandas as pd
import pytest

import cytostate as cs
from helpers import assert_same, round_trip

CLEAN = "gene,S1,S2\nTP53,1234.5,0\nSEPT2,7,0.25\nMARCH5,12,3\n"
EXPECTED = pd.DataFrame([[1234.5, 7, 12], [0, 0.25, 3]], ["S1", "S2"], ["TP53", "SEPT2", "MARCH5"])
TABS = CLEAN.replace(",", "\t")
SEMICOLONS = CLEAN.replace(",", ";").replace(".", ",")


@pytest.fixture
def read_text(tmp_path):
    def read_text(text, name="bulk.csv", **options):
        content = text if isinstance(text, bytes) else text.encode()
        (tmp_path / name).write_bytes(gzip.compress(content) if name.endswith(".gz") else content)
        return cs.io.read_bulk(tmp_path / name, **options)

    return read_text


VARIANTS = {
    "clean": CLEAN,
    "tabs": TABS,
    "bars": CLEAN.replace(",", "|"),
    "spaces of write.table": '"S1" "S2"\n"TP53" 1234.5 0\n"SEPT2" 7 0.25\n"MARCH5" 12 3\n',
    "decimal commas": SEMICOLONS,
    "grouped thousands": SEMICOLONS.replace("1234", "1.234"),
    "quoted thousands": CLEAN.replace("1234.5", '"1,234.5"'),
    "byte-order mark and CRLF": "\ufeff" + CLEAN.replace("\n", "\r\n"),
    "title": "Expression, in TPM\n\n" + CLEAN,
    "padded title": "Cohort 2024;;\nExported;2024;\n;;\n" + SEMICOLONS,
    "comments": "# made by, a tool, 2\n" + CLEAN + "# end\n",
    "empty rows": CLEAN.replace("\nSEPT2", "\n\n,,\nSEPT2") + ",,\n",
    "R's short header": TABS.removeprefix("gene\t"),
    "R's row numbers": '"","gene","S1","S2"\n"1","TP53",1234.5,0\n"2","SEPT2",7,0.25\n"3","MARCH5",12,3\n',
    "row numbers of a subset": ",gene,S1,S2\n8,TP53,1234.5,0\n3,SEPT2,7,0.25\n20,MARCH5,12,3\n",
    "row numbers saved twice": ",X,gene,S1,S2\n1,1,TP53,1234.5,0\n2,2,SEPT2,7,0.25\n3,3,MARCH5,12,3\n",
    "row numbers after the names": "gene,Unnamed: 0,S1,S2\nTP53,0,1234.5,0\nSEPT2,1,7,0.25\nMARCH5,2,12,3\n",
    "NanoString": "Code Class,Name,S1,S2\nEndogenous,TP53,1234.5,0\nEndogenous,SEPT2,7,0.25\nControl,MARCH5,12,3\n",
    "BED": "chr,start,end,gene,S1,S2\nchr17,1,5,TP53,1234.5,0\nchr2,2,8,SEPT2,7,0.25\nchr10,3,9,MARCH5,12,3\n",
    "Illumina": "ID_REF,S1,Detection Pval,S2,Detection Pval\nTP53,1234.5,0,0,1\nSEPT2,7,0,0.25,1\nMARCH5,12,0,3,0\n",
    "trailing delimiters": CLEAN.replace("\n", ",\n").replace(",\n", "\n", 1),
    "padded fields": CLEAN.replace(",", " , "),
    "a copied row": CLEAN + "SEPT2,7,0.25\n",
    "a repeated header": CLEAN.replace("MARCH5", "gene,S1,S2\nMARCH5"),
    "a total": CLEAN + "Total,1253.5,3.25\n",
    "HTSeq's counters": CLEAN + "__no_feature,9,9\n",
    "names last": "S1,S2,gene\n1234.5,0,TP53\n7,0.25,SEPT2\n12,3,MARCH5\n",
    "dates": CLEAN.replace("SEPT2", "2-Sep").replace("MARCH5", "Mar-05"),
    "numeric dates": CLEAN.replace("SEPT2", "9/2/2024").replace("MARCH5", "2024-03-05 00:00:00"),
    "TCGA's ids": CLEAN.replace("TP53", "TP53|7157").replace("SEPT2", "SEPT2|4735"),
    "DepMap": ",TP53 (7157),SEPT2 (4735),MARCH5 (54708)\nS1,1234.5,7,12\nS2,0,0.25,3\n",
    "featureCounts": "Geneid\tChr\tLength\tS1\tS2\nTP53\t17\t9\t1234.5\t0\nSEPT2\t2\t8\t7\t0.25\nMARCH5\tX\t7\t12\t3\n",
    "summaries": "gene,S1,S2,Total\nTP53,1234.5,0,1235\nSEPT2,7,0.25,7\nMARCH5,12,3,15\nSum,1,1,1\nMean,,1,\n",
    "title without a blank line": "Expression, in TPM\n" + CLEAN.replace("gene", "tag"),
    "titles with numbers": "Year,2024\nBatch,1\nRun,7\n" + CLEAN + CLEAN.partition("\n")[2],
    "commented header": "# a tool\n#" + TABS,
    "group row below the header": TABS.replace("gene", "").replace("\nTP53", "\ngroup\tcontrol\ttreated\nTP53"),
    "group row above the header": "\tcontrol\ttreated\n" + TABS,
    "Firehose": TABS.replace("gene", "Hybridization REF").replace("\nTP53", "\ngene_id\tcount\tcount\nTP53"),
    "GEO": '!Series_title\t"x"\n' * 200
    + '!Sample_title\t"a"\t"b"\n!series_matrix_table_begin\n'
    + TABS
    + "!series_matrix_table_end\n",
    "featureCounts with exons": TABS.replace("gene", "Geneid\tChr\tStart")
    .replace("3\t1234", "3\t1;1;1\t5;6;7\t1234")
    .replace("T2", "T2\t2\t9")
    .replace("H5", "H5\tX;X\t1;2"),
    "GCT 1.2": "#1.2\n3\t2\nName\tDescription\tS1\tS2\nTP53\t1\t1234.5\t0\nSEPT2\t2\t7\t0.25\nMARCH5\t3\t12\t3\n",
    "GCT 1.3": "#1.3\n3\t2\t0\t1\n" + TABS.replace("\nTP53", "\ngrade\t1\t2\nTP53"),
}


@pytest.mark.parametrize("variant", VARIANTS)
def test_read_bulk_variant_equals_clean_table(read_text, variant):
    assert_same(read_text(VARIANTS[variant]).to_df(), EXPECTED)


def test_read_bulk_keeps_annotations_and_round_trips(read_text, tmp_path):
    adata = read_text(VARIANTS["DepMap"], "bulk.csv.gz")
    assert adata.var["entrez_id"].tolist() == ["7157", "4735", "54708"]
    assert_same(round_trip(adata, tmp_path), adata)
    assert read_text(VARIANTS["featureCounts"]).var["Length"].tolist() == [9, 8, 7]
    assert read_text(VARIANTS["GCT 1.3"]).obs["grade"].tolist() == ["1", "2"]


def test_read_bulk_spreadsheet_restores_date_cells(tmp_path):
    table = EXPECTED.T.rename(index={"SEPT2": datetime.datetime(2024, 9, 2)})
    with pd.ExcelWriter(tmp_path / "bulk.xlsx") as book:
        pd.DataFrame({"notes": ["made up"]}).to_excel(book, sheet_name="About", index=False)
        table.to_excel(book, sheet_name="TPM", startrow=2, startcol=1)
    assert_same(cs.io.read_bulk(tmp_path / "bulk.xlsx").to_df(), EXPECTED)
    with pd.ExcelWriter(tmp_path / "bulk.xlsx", mode="a") as book:
        (2 * table).to_excel(book, sheet_name="Twice")
    with pytest.raises(ValueError, match="'TPM', 'Twice'"):
        cs.io.read_bulk(tmp_path / "bulk.xlsx")
    assert_same(cs.io.read_bulk(tmp_path / "bulk.xlsx", sheet="Twice").to_df(), 2 * EXPECTED)


def test_read_bulk_keeps_numeric_names(read_text):
    adata = read_text("Entrez;001;002\n7157;5;6\n2099;7;8\n")
    assert (list(adata.obs_names), list(adata.var_names)) == (["001", "002"], ["7157", "2099"])


def test_read_bulk_keeps_samples_named_by_dose_or_construct(read_text):
    assert list(read_text("gene,0.1,1.0\nA,1,2\n").obs_names) == ["0.1", "1.0"]
    assert list(read_text("gene,full_length,GC\nA,1,2\n").obs_names) == ["full_length", "GC"]


def test_read_bulk_detects_decimal_comma_after_first_lines(read_text):
    rows = "".join(f"G{i}\t{i}\n" for i in range(3000))
    assert read_text(f"gene\tS1\n{rows}LAST\t0,5\n").X[0, -2:].tolist() == [2999, 0.5]


@pytest.mark.parametrize("pseudocount", [1, 0.001])
def test_read_bulk_inverts_log2(read_text, pseudocount):
    adata = read_text(np.log2(EXPECTED.T + pseudocount).round(4).to_csv(), log2_pseudocount=pseudocount)
    np.testing.assert_allclose(adata.X, EXPECTED, rtol=1e-3)


def test_read_bulk_combines_repeated_genes(read_text):
    for method, expected in {"sum": [10, 1.25], "mean": [5, 0.625]}.items():
        with pytest.warns(UserWarning, match="SEPT2"):
            assert read_text(CLEAN + "SEPT2,3,1\n", repeated=method).to_df()["SEPT2"].tolist() == expected


def test_read_bulk_keeps_ambiguous_dates_distinct_and_mouse_case(read_text):
    with pytest.warns(UserWarning, match="MARCH1 or MARC1"):
        adata = read_text("gene,S1\nActb,1\nTrp53,1\n1-Mar,2\n1-Mar,3\n7-Sep,4\n")
    assert list(adata.var_names) == ["Actb", "Trp53", "1-Mar", "1-Mar_1", "Sept7"]


BEFORE, AFTER = [f"GENE{letter}" for letter in "ABCDEFGHI"], ["MARCKS", "TP53"]


@pytest.mark.parametrize(
    "genes",
    [
        "MARC1 MARC2 MARCH1 MARCH10 MARCH11 MARCH2 MARCH3",
        "MARC1 MARC2 MARCH1 MARCH2 MARCH3 MARCH10",
    ],
)
def test_read_bulk_resolves_dates_by_sort_order(read_text, genes):
    def format_table(names):
        return "gene,S1\n" + "".join(f"{name},{i}\n" for i, name in enumerate(names))

    dates = [f"{gene.lstrip('MARCH')}-Mar" for gene in genes.split()]
    assert_same(
        read_text(format_table([*BEFORE, *dates, *AFTER])), read_text(format_table([*BEFORE, *genes.split(), *AFTER]))
    )
    for names in ([*dates, *BEFORE, *AFTER], [*AFTER, *dates, *BEFORE[::-1]]):
        with pytest.warns(UserWarning, match="MARCH1 or MARC1"):
            assert read_text(format_table(names)).X[0].tolist() == list(range(len(names)))


def test_read_bulk_resolves_dates_by_id_or_other_symbol(read_text):
    adata = read_text("Hugo_Symbol,Entrez_Gene_Id,S1\nTP53,7157,1\n1-Mar,55016,2\n1-Mar,64757,3\n")
    assert adata.to_df().loc["S1"].to_dict() == {"TP53": 1, "MARCH1": 2, "MARC1": 3}
    assert list(read_text("gene,S1\nMOSC1,1\nMARCHF2,1\n1-Mar,2\n2-Mar,3\n").var_names[2:]) == ["MARCH1", "MARC2"]


def test_read_bulk_warns_on_missing_values(read_text):
    with pytest.warns(UserWarning, match="1 missing"):
        assert np.isnan(read_text(CLEAN.replace(",7,", ",NA,")).X[0, 1])


@pytest.mark.parametrize(
    ("text", "options", "message"),
    [
        ("", {}, "no rows of numbers"),
        (CLEAN.split("\n", 1)[1], {}, "no header"),
        ("S1,S2\n4,5\n6,7\n", {}, "no column of names"),
        (CLEAN.replace("S2", "S1"), {}, "repeats the samples 'S1'"),
        (CLEAN.replace(",7,", ",#DIV/0!,"), {}, "'S1' contains '#DIV/0!'.*'SEPT2'"),
        (CLEAN + "KRT5,3", {}, "KRT5,3.*truncated"),
        (CLEAN.replace("SEPT2", ""), {}, "row 2.*no name"),
        ("gene\tS1\nA\t1,234\nB\t12\n", {}, "decimals or thousands"),
        ("gene\tS1\nA\t1.234\nB\t12\n", {}, "decimals or thousands"),
        ("gene,S1\nA,1.5\nA,2.5\n", {}, "look like logarithms"),
        (CLEAN, {"log2_pseudocount": 1}, "not logarithms"),
        ("gene,S1\nA,-9.9658\nB,2\n", {"log2_pseudocount": 1}, "log2_pseudocount=0.001"),
        (CLEAN.encode("utf-16"), {}, "encoding="),
    ],
)
def test_read_bulk_raises_on_ambiguous_input(read_text, text, options, message):
    with pytest.raises(ValueError, match=message):
        read_text(text, **options)


def test_read_bulk_arguments_resolve_ambiguous_input(read_text):
    assert read_text("gene\tS1\nA\t1,234\nB\t12\n", decimal=".").X.tolist() == [[1234, 12]]
    assert_same(read_text(("Title\r\n" + TABS).encode("utf-16"), encoding="utf-16").to_df(), EXPECTED)
    assert_same(read_text(CLEAN, genes="columns").to_df(), EXPECTED.T)


@pytest.mark.parametrize(
    "columns",
    [
        "start_position,end_position,percentage_gene_gc_content",
        "Gene start (bp),Gene end (bp),NCBI gene (formerly Entrezgene) ID",
        "gene_start,gene_end,gene_chr",
        "start,width,Copies",
        "start,end,baseMean",
    ],
)
def test_read_bulk_moves_numeric_annotations_to_var(read_text, columns):
    adata = read_text(
        f"gene,S1,S2,{columns}\nTP53,1234.5,0,100000001,100000009,1\nSEPT2,7,0.25,3,4,2\nMARCH5,12,3,5,6,3\n"
    )
    assert_same(adata.to_df(), EXPECTED)
    assert adata.var.iloc[0].tolist() == [100000001, 100000009, 1]


def test_read_bulk_keeps_samples_named_start_and_end(read_text):
    assert list(read_text("gene,start,mid,end\nESR1,1,2,3\nKRT5,40,5,6\n").obs_names) == ["start", "mid", "end"]


def test_read_bulk_raises_on_uncorrelated_column_until_samples_are_named(read_text):
    rng = np.random.default_rng(0)
    table = pd.DataFrame(rng.poisson(rng.lognormal(4, 2, (2000, 1)), (2000, 3)), columns=["a", "b", "c"])
    table = table.set_axis([f"G{i}" for i in table.index]).assign(failed=rng.poisson(0.05, 2000))
    assert read_text(table.to_csv()).n_obs == 4
    text = table.assign(score=rng.random(2000)).to_csv()
    with pytest.raises(ValueError, match=r"'score', which do not correlate.*samples="):
        read_text(text)
    adata = read_text(text, samples=["c", "a"])
    np.testing.assert_array_equal(adata.X.T, table[["c", "a"]])
    assert list(adata.var) == ["b", "failed", "score"]


@pytest.mark.parametrize("names", [["WT", "TP53", "EGFR"], ["Tumour (1)", "Tumour (2)", "Normal (1)"]])
@pytest.mark.parametrize(("label_header", "genes"), [("gene", "CD3D KRT5 VIM LCK"), ("", "ACTB GAPDH B2M VIM")])
def test_read_bulk_does_not_transpose_on_sample_names(read_text, names, label_header, genes):
    table = pd.DataFrame(1, pd.Index(genes.split(), name=label_header), names)
    assert list(read_text(table.to_csv()).obs_names) == names


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (",WT,TP53\nA,1,2\nB,3,4\nC,5,6\n", "genes='columns' or genes='rows'"),
        ("gene,a_count,a_fpkm\nA,1,2.5\n", "different units.*'a_count', 'a_fpkm'"),
        ("gene,polyA,total\nA,1,2\nB,5,1\n", "'total' may be a sample"),
        ("A,1,2\ngene,S1,S2\nB,3,4\n", "no header"),
        ("x,a,b\ny,c,d\nA,1,2\n", "line 1 or line 2"),
    ],
)
def test_read_bulk_lists_candidates_of_ambiguous_table(read_text, text, message):
    with pytest.raises(ValueError, match=message):
        read_text(text)


@pytest.mark.parametrize("symbol", ["", "NA"])
def test_read_bulk_names_rows_without_symbol_by_id(read_text, symbol):
    adata = read_text(f"Hugo_Symbol,Entrez_Gene_Id,S1\n{symbol},901,1\n{symbol},902,2\nTP53,7157,3\n")
    assert adata.to_df().loc["S1"].to_dict() == {"901": 1, "902": 2, "TP53": 3}


def test_read_bulk_does_not_sum_rows_named_na(read_text):
    assert read_text("gene,S1\nTP53,1\nNA,2\nNA,3\n").to_df().loc["S1"].to_dict() == {"TP53": 1, "NA_2": 2, "NA_3": 3}


def test_read_bulk_stores_header_rows_in_obs(read_text):
    assert read_text(VARIANTS["GEO"]).obs.to_dict("list") == {"title": ["a", "b"]}
    annotations = "".join(f"field {i}\t{'a' * 1000}\t{'b' * 1000}\n" for i in range(200))
    adata = read_text("#1.3\n3\t2\t0\t200\n" + TABS.replace("TP53", annotations + "TP53"))
    assert_same(adata.to_df(), EXPECTED)
    assert list(adata.obs) == [f"field_{i}" for i in range(200)]


def test_read_bulk_depmap_uses_default_profile_of_each_model(read_text):
    text = ",SequencingID,ModelID,IsDefaultEntryForModel,VIM (7431)\n0,a,ACH-1,No,1\n1,b,ACH-1,Yes,2\n2,c,ACH-2,Yes,3\n"
    assert read_text(text).to_df()["VIM"].to_dict() == {"ACH-1": 2, "ACH-2": 3}


# File name, content and layers. {x} is the value of .X for gene A; the first layer has 7.
ONE_SAMPLE_FILES = {
    "gdc": (
        "{}.rna_seq.augmented_star_gene_counts.tsv",
        "# gene-model: GENCODE v36\ngene_id,gene_name,unstranded,stranded_first,stranded_second,tpm_unstranded\n"
        "N_unmapped,,9,9,9,\nA,a,7,1,1,{x}\nB,b,1,1,1,0.5\n",
        ["unstranded", "stranded_first", "stranded_second"],
    ),
    "salmon": ("{}/quant.sf", "Name,Length,EffectiveLength,TPM,NumReads\nA,9,8.5,{x},7\nB,9,8.5,1,1\n", ["NumReads"]),
    "rsem": (
        "{}.genes.results",
        "gene_id,length,effective_length,expected_count,TPM,FPKM\nA,9,8.5,7,{x},1\nB,9,8.5,1,1,1\n",
        ["expected_count", "FPKM"],
    ),
    "kallisto": (
        "{}/abundance.tsv",
        "target_id,length,eff_length,est_counts,tpm\nA,9,8.5,7,{x}\nB,9,8.5,1,1\n",
        ["est_counts"],
    ),
    "star": (
        "{}_ReadsPerGene.out.tab",
        "N_noFeature,9,9,9\nA,{x},7,1\nB,1,1,1\n",
        ["stranded_first", "stranded_second"],
    ),
    "htseq": ("{}.txt", "A,{x}\nB,1\n__no_feature,9\n", []),
}


@pytest.mark.parametrize("format_name", ONE_SAMPLE_FILES)
def test_read_bulk_joins_one_sample_files(tmp_path, format_name):
    name, text, layers = ONE_SAMPLE_FILES[format_name]
    paths = [tmp_path / name.format(sample) for sample in ("s1", "s2")]
    for x, path in enumerate(paths, start=3):
        path.parent.mkdir(exist_ok=True)
        path.write_text(text.format(x=x).replace(",", "\t"))
    adata = cs.io.read_bulk(paths)
    assert (list(adata.var_names), adata.to_df()["A"].to_dict()) == (["A", "B"], {"s1": 3, "s2": 4})
    assert set(filter(None, adata.layers)) == set(layers)
    assert_same(round_trip(adata, tmp_path), adata)
    assert list(cs.io.read_bulk({"tumour": paths[0]}).obs_names) == ["tumour"]
    for layer in layers[:1]:
        assert adata.layers[layer][:, 0].tolist() == cs.io.read_bulk(paths, samples=layer).X[:, 0].tolist() == [7, 7]


def test_read_bulk_format_overrides_recognition(read_text, tmp_path):
    assert read_text("A\t5\nB\t6\n", "counts.txt", format="htseq").X.tolist() == [[5, 6]]
    with pytest.raises(ValueError, match="columns of format='salmon'"):
        read_text(CLEAN, format="salmon")
    read_text("A\t5\n__no_feature\t6\n", "counts.txt")
    with pytest.raises(ValueError, match="different format"):
        cs.io.read_bulk([tmp_path / "counts.txt", tmp_path / "bulk.csv"])


def test_read_bulk_keeps_entrez_row_names_before_symbols(read_text):
    result = read_text(",SYMBOL,S1,S2\n1,A1BG,3,4\n2,NA,5,6\n9,NAT1,3,3\n")
    assert list(result.var_names) == ["1", "2", "9"]
