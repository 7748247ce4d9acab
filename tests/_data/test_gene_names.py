import anndata as ad
import numpy as np
import pandas as pd
import pytest

from cytostate._data.container import Container
from cytostate._data.gene_names import find_genes, match_genes


def make_container(names, **columns):
    return Container(ad.AnnData(np.ones((1, len(names))), var=pd.DataFrame(columns, index=names)))


@pytest.mark.parametrize(
    ("query", "available", "expected"),
    [
        (["ACTB", "Actb", "actb"], ["mm10___Actb", "GRCh38_ACTB"], [1, 0, -1]),
        (["TP53", "ENSG00000141510"], ["GRCh38-2020-A_TP53", "hg19_ENSG00000141510.4"], [0, 1]),
        (["Actb", "HLA-A", "MT-CO1"], ["mm10---Actb", "GRCh38-HLA-A", "GRCh38-2020-A-MT-CO1"], [0, 1, 2]),
        (["7157", "1.5"], [7157.0, 15.0], [0, -1]),
        (["CCL3"], ["CCL3_ENSG00000006075"], [0]),
        (["AC004.1", "HLA_A", "A"], ["AC004.2", "hla_a"], [-1, 1, -1]),
        (["a", "b"], ["a", "b", "a"], [-1, 1]),
        ([], ["a"], []),
        (["a"], [], [-1]),
    ],
)
def test_find_genes_normalizes_names_without_guessing(query, available, expected):
    assert find_genes(query, available).tolist() == expected


@pytest.mark.parametrize("column", ["feature_name", "gene_symbols", "gene_name"])
def test_container_matches_symbol_column_unless_another_is_named(column):
    symbols = pd.Categorical(["CD4", None, "CD8A", "CD8A"])
    container = make_container(["w", "x", "y", "z"], **{column: symbols}, other=list("abcd"))
    assert container.find_genes(["CD4", "x", "CD8A", "nan"]).tolist() == [0, 1, -1, -1]
    assert container.find_genes(["CD4", "b"], "other").tolist() == [-1, 1]


def test_find_genes_ignores_row_numbers_in_identifier_columns():
    first, second = (make_container(list(names), gene_id=["0", "1"], symbol=[5, 6]) for names in ("ab", "cd"))
    assert find_genes(first.get_gene_identifiers(), second.get_gene_identifiers()).tolist() == [-1, -1]


def test_find_genes_prefers_paralog_with_same_symbol():
    container = make_container(["Eno1b", "Eno1", "Ins1", "Ins2"], human_ortholog=["ENO1", "ENO1", "INS", "INS"])
    assert container.find_genes(["ENO1", "INS"]).tolist() == [1, -1]


def test_match_genes_gives_gene_to_best_of_several_queries():
    available = make_container(["CXCL8"], symbol_aliases=["IL8|NAF"]).get_gene_identifiers()
    assert match_genes(["IL8", "CXCL8"], available, source="the model").tolist() == [-1, 0]
    with pytest.raises(ValueError, match="2 names are repeated"):
        match_genes(["IL8", "NAF"], available, source="the model")
