"""Genomic intervals: of peaks, parsed from their names, and of genes, read from an annotation table."""

import re

import numpy as np
import pandas as pd

from cytostate._errors import InputError, InputTypeError
from cytostate._messages import format_items
from cytostate._numerics.blocks import Array
from cytostate._validation import make_key_error

_INTERVAL_PATTERN = re.compile(r"(.+?)[:_-](\d+)[_-](\d+)")
# Column names of BED, GTF, UCSC and BioMart tables, in lower case without punctuation and in order of priority.
_COLUMN_ALIASES = {
    "chrom": ("chrom", "chromosome", "chr", "seqname", "seqnames", "seqid", "chromosomename", "chromosomescaffoldname"),
    "start": ("start", "chromstart", "startposition", "txstart", "genestartbp"),
    "end": ("end", "chromend", "endposition", "txend", "geneendbp"),
    "strand": ("strand",),
    "gene": ("genename", "genesymbol", "gene", "symbol", "externalgenename", "hgncsymbol", "name2", "name"),
    "feature": ("feature", "type"),
}
_STRAND_SIGNS = {"+": 1, "1": 1, "1.0": 1, "-": -1, "-1": -1, "-1.0": -1}


def are_peaks(names: Array) -> bool:
    """Return whether about 200 evenly spaced feature names are all genomic intervals."""
    matches = (_INTERVAL_PATTERN.fullmatch(str(name)) for name in names[:: max(1, len(names) // 200)])
    return all(match is not None and int(match[2]) < int(match[3]) for match in matches)


def parse_peak_intervals(names: Array) -> pd.DataFrame:
    """Parse names such as ``chr1:100-200``, ``chr1-100-200`` or ``chr1_100_200`` to `chrom`, `start` and `end`."""
    parts = [match.groups() if (match := _INTERVAL_PATTERN.fullmatch(name)) else None for name in names]
    if (is_invalid := np.array([part is None for part in parts])).any():
        raise InputError(
            f"{is_invalid.sum():,} features are not named as peaks are, like 'chr1:100-200': "
            f"{format_items(names[is_invalid], 4)}. Pass the ATAC modality as mod, or put such names in .var_names."
        )
    chrom, start, end = ([part[i] for part in parts if part] for i in range(3))
    return pd.DataFrame(
        {"chrom": chrom, "start": np.array(start, dtype=np.int64), "end": np.array(end, dtype=np.int64)}
    )


def read_gene_intervals(genes: pd.DataFrame) -> pd.DataFrame:
    """Return `gene`, `chrom`, `start` and `end`; with a strand, the interval is the transcription start site.

    Rows without a name or coordinates are dropped, as are exons and other sub-gene features of GTF and GFF3.
    """
    if not isinstance(genes, pd.DataFrame):
        raise InputTypeError(f"genes must be a DataFrame of the genes' positions; got {type(genes).__name__}.")
    normalized_columns = {re.sub("[^a-z0-9]", "", str(name).lower()): name for name in genes.columns}
    column_by_role = {
        role: next((normalized_columns[alias] for alias in names if alias in normalized_columns), None)
        for role, names in _COLUMN_ALIASES.items()
    }
    for role in ("chrom", "start", "end"):
        if column_by_role[role] is None:
            raise make_key_error(role, "the columns of genes", genes.columns, "It needs chrom, start and end.")
    table = pd.DataFrame({role: genes[name].to_numpy() for role, name in column_by_role.items() if name is not None})
    if column_by_role["gene"] is None:
        if pd.api.types.is_numeric_dtype(genes.index):
            raise InputError("genes has no names. Put them in its index, or in a column called 'gene_name'.")
        table["gene"] = genes.index.to_numpy()
    if "feature" in table and table["feature"].isin(["gene", "exon"]).any():
        is_gene = table["feature"].astype(str).str.endswith("gene")  # also ncRNA_gene and pseudogene
        # In GFF3, the Name of a transcript is not that of its gene.
        has_transcript_names = column_by_role["gene"] == normalized_columns.get("name", "") and is_gene.any()
        table = table[is_gene | table["feature"].isin([] if has_transcript_names else ["transcript", "mRNA"])]
    table = table.dropna(subset=["chrom", "start", "end", "gene"])
    table = table[table["gene"] != ""]
    if table.empty:
        raise InputError(
            "genes has no row with a name and coordinates. From a GTF, pass the rows of genes or transcripts."
        )
    start, end = (pd.to_numeric(table[name]).to_numpy(dtype=np.int64) for name in ("start", "end"))
    if (start > end).any():
        raise InputError(
            f"{np.count_nonzero(start > end):,} genes start after they end. Put the smaller number in start."
        )
    strand = table["strand"].astype(str).map(_STRAND_SIGNS).to_numpy() if "strand" in table else np.zeros(len(table))
    return table.assign(start=np.where(strand == -1, end, start), end=np.where(strand == 1, start, end))


def normalize_chromosome_names(names: pd.Series) -> Array:
    """Map UCSC (``chr1``, ``chrM``) and Ensembl (``1``, ``MT``) chromosome names to one form."""
    codes, levels = pd.factorize(names)
    normalized = [str(level).upper().removeprefix("CHR").removesuffix(".0") for level in levels]
    return np.array(["M" if name == "MT" else name for name in normalized], dtype=object)[codes]
