"""The named formats of bulk expression tables, and the column names that are not samples."""

import re
from dataclasses import dataclass

# Removed from a file's name to give its sample's. If nothing is left, the directory names the sample.
FILE_SUFFIX = (
    r"[._]?(ReadsPerGene\.out\.tab|quant(\.genes)?\.sf|abundance\.tsv|(genes|isoforms)\.results|rna_seq\..*)$|\.[^.]*$"
)
# The rows that HTSeq and STAR add for reads that were assigned to no gene.
SUMMARY_ROW = r"^(__\w+|N_(unmapped|multimapping|noFeature|ambiguous))$"
# Gene annotations and per-gene statistics, in lower case without punctuation.
ANNOTATION_COLUMN = re.compile(
    r".*(entrez|(?<!full)length|chromosome|gccontent|log2?fc|foldchange|pvalue).*|.*(start|end)(bp|pos|position)"
    r"|(gene|tx|transcript|cds|exon|chr|chrom|genomic)s?(start|end|stop|pos|size|len|width|counts?|gc|version)"
    r"|(gene|tx)?(chr|chrom|seqnames?|strand|description)|(ncbi|hgnc|gene|tax)+id|id|width|len|efflen|copies|position|tss"
    r"|(n|num)(exons|transcripts)|(pct|percent)gc|gc(pct|percent)|basemean|lfcse|stat|padj|fdr|qvalue|logcpm|aveexpr"
    r"|.*(pval|conflo|confhi)|index|unnamed\d+"
)


@dataclass(frozen=True)
class BulkFormat:
    """The columns that one tool writes. GCT and GEO files differ only in their header rows: see `read_layout`."""

    signature: tuple[str, ...] = ()  # column names that must all be present
    quantities: tuple[str, ...] = ()  # the columns of a one-sample file: the first is .X, and the others are layers
    label_column: str | None = None
    row_filter: str | None = None  # only rows with "Yes" in this column are read
    genes: str = "rows"
    headerless_names: tuple[str, ...] = ()  # the column names of a format without a header
    summary_row: str | None = None  # the row that identifies a format without a header


_STRANDS = ("unstranded", "stranded_first", "stranded_second")
BULK_FORMATS = {
    "gdc": BulkFormat(
        ("tpm_unstranded", *_STRANDS), ("tpm_unstranded", *_STRANDS, "fpkm_unstranded", "fpkm_uq_unstranded")
    ),
    "salmon": BulkFormat(("EffectiveLength", "TPM", "NumReads"), ("TPM", "NumReads")),
    "rsem": BulkFormat(("effective_length", "expected_count", "TPM"), ("TPM", "expected_count", "FPKM")),
    "kallisto": BulkFormat(("eff_length", "est_counts", "tpm"), ("tpm", "est_counts")),
    "star": BulkFormat(quantities=_STRANDS, headerless_names=("gene", *_STRANDS), summary_row="N_noFeature"),
    "htseq": BulkFormat(quantities=("counts",), headerless_names=("gene", "counts"), summary_row="__no_feature"),
    "depmap": BulkFormat(("ModelID",), label_column="ModelID", row_filter="IsDefaultEntryForModel", genes="columns"),
    "table": BulkFormat(genes="auto"),
}
