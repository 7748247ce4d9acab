"""The GMDF paper's signatures of activated and dysfunctional T cells."""

from cytostate._api import public_function


@public_function
def t_cell_signatures() -> dict[str, dict[str, list[str]]]:
    """Return human CD8 T-cell gene signatures, for :func:`cytostate.tl.overall_expression` and related tools.

    Both are from Tooley et al. (2024). `"activation"` is their cytotoxic markers against their naive and memory
    markers. `"chronic_activation"` has the ten genes of that program that their text names, not all 100 of their
    supplement; with enough cells, use the top genes of your own :func:`cytostate.tl.gmdf` program.

    Returns
    -------
    The `"up"` and `"down"` genes of each signature.

    Examples
    --------
    >>> import cytostate as cs
    >>> cs.datasets.t_cell_signatures()["activation"]["down"]
    ['CCR7', 'TCF7', 'LEF1', 'SELL']
    """
    return {
        "activation": {
            "up": ["NKG7", "CCL4", "CST7", "PRF1", "GZMA", "GZMB", "IFNG", "CCL3"],
            "down": ["CCR7", "TCF7", "LEF1", "SELL"],
        },
        "chronic_activation": {
            "up": ["HAVCR2", "TIGIT", "PDCD1", "CTLA4", "LAG3", "TOX", "GZMB", "IFNG", "FASLG", "ZBED2"],
            "down": [],
        },
    }
