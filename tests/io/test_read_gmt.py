import gzip

import pytest

import cytostate as cs

CLEAN = "T cells, naive\t\tCD3D\tSEPT2\nB/plasma\tfrom a paper\tMS4A1\n"


@pytest.mark.parametrize(
    "text",
    [
        CLEAN,
        "\ufeff" + CLEAN.replace("\n", "\r\n"),
        "My sets\t\t\n\n" + CLEAN.replace("\n", "\t\t\n\t\t\n"),
        CLEAN.replace("\t", ";"),
        CLEAN.replace("T cells, naive", '"T cells, naive"').replace("\t", ","),
        CLEAN.replace("CD3D", ' CD3D \t"CD3D"'),
        CLEAN.replace("SEPT2", "2-Sep"),
        CLEAN.replace("from a paper", '"from a\npaper"'),
        CLEAN.replace("\t\t", '\t"unpaired\t'),
        CLEAN + CLEAN,
    ],
)
def test_read_gmt_variant_equals_clean_sets(tmp_path, text):
    (tmp_path / "sets.gmt.gz").write_bytes(gzip.compress(text.encode()))
    assert cs.io.read_gmt(tmp_path / "sets.gmt.gz") == {"T cells, naive": ["CD3D", "SEPT2"], "B/plasma": ["MS4A1"]}


@pytest.mark.parametrize(
    ("text", "message"), [("CD3D\nCD4\n", "no gene set"), (CLEAN + "B/plasma\t\tX\n", "repeats the name")]
)
def test_read_gmt_raises_on_invalid_file(tmp_path, text, message):
    (tmp_path / "sets.gmt").write_text(text)
    with pytest.raises(ValueError, match=message):
        cs.io.read_gmt(tmp_path / "sets.gmt")


def test_read_gmt_reads_hallmark(reference):
    sets = cs.io.read_gmt(reference / "data/hallmark.gmt")
    assert len(sets) == 50
    assert len(sets["HALLMARK_INTERFERON_ALPHA_RESPONSE"]) == 97


@pytest.mark.parametrize("name", ["sets.gmx", "sets.txt"])
def test_read_gmt_reads_gmx_columns(tmp_path, name):
    (tmp_path / name).write_text("T\tB\nna\tna\nCD3D\tMS4A1\nLCK\n")
    assert cs.io.read_gmt(tmp_path / name) == {"T": ["CD3D", "LCK"], "B": ["MS4A1"]}


def test_read_gmt_keeps_first_gene_without_descriptions(tmp_path):
    (path := tmp_path / "sets.gmt").write_text("T cell\tCD3D\tLCK\nNK cell\tLCK\tGNLY\n")
    assert cs.io.read_gmt(path) == {"T cell": ["CD3D", "LCK"], "NK cell": ["LCK", "GNLY"]}
    path.write_text("T cell\tCD3D\tLCK\nB cell\tMS4A1\tCD79A\n")
    with pytest.raises(ValueError, match="has_descriptions="):
        cs.io.read_gmt(path)
    assert cs.io.read_gmt(path, has_descriptions=False)["B cell"] == ["MS4A1", "CD79A"]


@pytest.mark.parametrize(
    "descriptions", ["NA NA", "R-HSA-109581 R-HSA-109582", "WP100 WP254", "KEGG KEGG", "Blood Liver", "KEGG REACTOME"]
)
def test_read_gmt_does_not_read_descriptions_as_genes(tmp_path, descriptions):
    (path := tmp_path / "sets.gmt").write_text("a\t{}\tCD3D\nb\t{}\tLCK\n".format(*descriptions.split()))
    assert cs.io.read_gmt(path) == {"a": ["CD3D"], "b": ["LCK"]}


def test_read_gmt_does_not_transpose_on_set_named_na(tmp_path):
    (path := tmp_path / "sets.gmt").write_text("A\t\tCD3D\nNA\t\tLCK\nB\t\tCD4\n")
    assert cs.io.read_gmt(path) == {"A": ["CD3D"], "NA": ["LCK"], "B": ["CD4"]}
