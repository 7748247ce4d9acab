import anndata as ad
import numpy as np
import pandas as pd
import pytest

import cytostate as cs
from cytostate._data.container import Container
from helpers import assert_same, round_trip
from resources import HUMAN_IDS


def make_genes(names, **columns):
    return ad.AnnData(np.ones((2, len(names)), dtype=np.float32), var=pd.DataFrame(columns, index=names))


def list_values(data, column):
    return data.var[column].astype(object).fillna("").tolist()


def test_annotate_genes_resolves_only_unambiguous_aliases(tmp_path):
    data = make_genes(["IL8", "igj", "MLL2", "TP53", f"{HUMAN_IDS['H2AZ1']}.7", "unlisted"])
    for _ in range(2):
        cs.pp.annotate_genes(data)
    assert list_values(data, "symbol") == ["CXCL8", "JCHAIN", "", "TP53", "H2AZ1", ""]
    assert list_values(data, "ensembl_id") == [HUMAN_IDS.get(symbol, "") for symbol in list_values(data, "symbol")]
    assert data.uns["annotate_genes"]["species"].tolist() == ["human"]
    restored = round_trip(data, tmp_path)
    assert_same(restored, data)
    assert Container(restored).find_genes(["CXCL8", "H2AFZ", "KMT2D", "HBA2"]).tolist() == [0, 4, -1, -1]


def test_annotate_genes_prefers_ensembl_id_and_keeps_user_column():
    data = make_genes(["MLL2"], gene_ids=[HUMAN_IDS["KMT2D"]], symbol=["MLL2"])
    with pytest.warns(UserWarning, match="already has 'symbol'"):
        cs.pp.annotate_genes(data)
    assert (list_values(data, "symbol"), list_values(data, "symbol_annotated")) == (["MLL2"], ["KMT2D"])
    assert Container(data).find_genes(["KMT2D"]).tolist() == [0]


def test_annotate_genes_maps_mouse_genes_to_unique_orthologs():
    data = make_genes(["Trp53", "Ins1", "ENSMUSG00000000002", "Hba-a1", "Lyz2"])
    cs.pp.annotate_genes(data)
    assert list_values(data, "symbol") == ["Trp53", "Ins1", "Ins2", "Hba-a1", "Lyz2"]
    assert list_values(data, "human_ortholog") == ["TP53", "INS", "INS", "", ""]


def test_annotate_genes_infers_species_per_genome_prefix():
    data = cs.pp.annotate_genes(make_genes(["GRCh38_TP53", "GRCh38_IL8", "mm10___Trp53"]), copy=True)
    assert list_values(data, "symbol") == ["TP53", "CXCL8", "Trp53"]
    assert Container(data).find_genes(["TP53", "Trp53"]).tolist() == [0, 2]


@pytest.mark.parametrize("species", [None, "human", "mouse"])
def test_annotate_genes_with_unknown_names_raises_without_mutation(species):
    data = make_genes(["probe_1", "probe_2"])
    with pytest.raises(ValueError, match=r"No gene name.*'probe_1'.*gene_symbols"):
        cs.pp.annotate_genes(data, species=species)
    assert_same(data, make_genes(["probe_1", "probe_2"]))
