"""Public gene set collections, by name."""

from cytostate._api import public_function
from cytostate._domain.resources import fetch_resource, read_r_data
from cytostate._validation import check_choice

# The file of each MSigDB collection, and the prefix of its set names.
_MSIGDB_COLLECTIONS = {
    "hallmark": ("h.all.v7.5.1.symbols.gmt", "HALLMARK_"),
    "reactome": ("c2.cp.v7.5.1.symbols.gmt", "REACTOME_"),
}
_3CA_CELL_TYPES = {
    f"3ca_{cell_type.lower()}": cell_type
    for cell_type in (
        "Cancer",
        "Epithelial",
        "Fibroblasts",
        "Endothelial",
        "Macrophages",
        "B_cells",
        "CD4_T_cells",
        "CD8_T_cells",
    )
}
GENE_SET_COLLECTIONS = (*_MSIGDB_COLLECTIONS, *_3CA_CELL_TYPES)


@public_function
def load_gene_sets(name: str) -> dict[str, list[str]]:
    """Load a public collection of human gene sets, downloading it on first use.

    The file is verified by checksum and cached in the directory named by the environment variable
    `CYTOSTATE_DATA_DIR`, by default the user's cache directory. See :doc:`/gene_sets` for credits and terms of use.

    Parameters
    ----------
    name
        `"hallmark"` (50 sets) or `"reactome"` (1,615 sets), both from MSigDB 7.5.1; or the meta-programs of one cell
        type in the Curated Cancer Cell Atlas: `"3ca_cancer"`, `"3ca_epithelial"`, `"3ca_fibroblasts"`,
        `"3ca_endothelial"`, `"3ca_macrophages"`, `"3ca_b_cells"`, `"3ca_cd4_t_cells"` or `"3ca_cd8_t_cells"`.

    Returns
    -------
    The gene symbols of each set, as published.

    Examples
    --------
    >>> import cytostate as cs
    >>> len(cs.datasets.load_gene_sets("3ca_cancer")["MP6 Hypoxia"])  # doctest: +SKIP
    50
    """
    check_choice("name", name, GENE_SET_COLLECTIONS)
    if name in _3CA_CELL_TYPES:
        programs = read_r_data(fetch_resource("MP_list.RDS.gz"))[_3CA_CELL_TYPES[name]]
        return {" ".join(program.split()): genes.tolist() for program, genes in programs.items()}
    file_name, prefix = _MSIGDB_COLLECTIONS[name]
    rows = (line.split("\t") for line in fetch_resource(file_name).read_text("utf-8").splitlines())
    return {row[0]: row[2:] for row in rows if row[0].startswith(prefix)}
