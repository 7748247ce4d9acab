import re

import pytest

import cytostate as cs
from cytostate._domain.resources import RESOURCES, fetch_resource
from cytostate.datasets._gene_sets import GENE_SET_COLLECTIONS
from fits import get_fitted_data

HALLMARK_FILE = "h.all.v7.5.1.symbols.gmt"


def test_load_gene_sets_downloads_once_and_then_reads_cache(resource_server):
    for _ in range(2):
        assert cs.datasets.load_gene_sets("reactome") == {"REACTOME_B": ["INS", "TP53"]}
    assert resource_server.requested_paths == ["/c2.cp.v7.5.1.symbols.gmt"]
    assert [path.name for path in resource_server.cache_directory.iterdir()] == ["c2.cp.v7.5.1.symbols.gmt"]


def test_load_gene_sets_replaces_corrupt_cached_file(resource_server):
    resource_server.cache_directory.mkdir()
    (resource_server.cache_directory / HALLMARK_FILE).write_text("HALLMARK_NK\turl\tNKG7\n")
    assert len(cs.datasets.load_gene_sets("hallmark")["HALLMARK_NK"]) == 6


@pytest.mark.parametrize("failure", ["not_found", "checksum", "truncated"])
def test_load_gene_sets_failed_download_names_url_and_leaves_no_file(resource_server, failure):
    if failure == "not_found":
        (resource_server.remote_directory / HALLMARK_FILE).unlink()
    elif failure == "checksum":
        (resource_server.remote_directory / HALLMARK_FILE).write_text("<html>Sign in</html>")
    resource_server.truncate_responses = failure == "truncated"
    message = f"{resource_server.url}/{HALLMARK_FILE} into {resource_server.cache_directory}"
    with pytest.raises(OSError, match=re.escape(message)):
        cs.datasets.load_gene_sets("hallmark")
    assert not list(resource_server.cache_directory.iterdir())


def test_tools_download_only_for_collection_name(resource_server, tmp_path, monkeypatch):
    data = get_fitted_data("titan")
    monkeypatch.chdir(tmp_path)
    (tmp_path / "reactome").write_text("local\turl\tNKG7\tGNLY\tGZMB\n")
    cs.tl.annotate(data, "titan")
    cs.tl.enrich(data, "titan", "reactome")
    assert set(data.uns["titan_enrich"]["table"]["gene_set"]) == {"local"}
    with pytest.raises(ValueError, match="'halmark' is neither a file nor one of 'hallmark'"):
        cs.tl.enrich(data, "titan", "halmark")
    assert resource_server.requested_paths == []
    cs.tl.enrich(data, "titan", "hallmark")
    cs.tl.overall_expression(data, "hallmark")
    assert set(data.uns["titan_enrich"]["table"]["gene_set"]) == set(data.uns["overall_expression"]["names"])
    assert data.uns["overall_expression"]["names"].tolist() == ["HALLMARK_NK"]


def test_load_gene_sets_reads_published_files(public_resources):
    assert all(fetch_resource(name).parent == public_resources.resolve() for name in RESOURCES)
    sizes = [len(cs.datasets.load_gene_sets(name)) for name in GENE_SET_COLLECTIONS]
    assert sizes == [50, 1615, 41, 24, 22, 15, 13, 12, 10, 12]
    assert "TOP2A" in cs.datasets.load_gene_sets("3ca_cancer")["MP1 Cell Cycle - G2/M"]
