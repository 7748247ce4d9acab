"""Read bulk expression."""

import re
from collections.abc import Sequence
from typing import Literal

import anndata as ad
import numpy as np
import pandas as pd

from cytostate._api import public_function
from cytostate._errors import InputError
from cytostate._messages import format_items, track_progress, warn_user
from cytostate._numerics.blocks import Array
from cytostate._validation import as_names, check_choice

from ._bulk_formats import BULK_FORMATS, FILE_SUFFIX, SUMMARY_ROW
from ._bulk_table import read_bulk_table, resolve_bulk_format
from ._gene_dates import restore_gene_symbols
from ._table import Paths, TableFile, name_files

_MAX_LOG2 = 40
_SYMBOL_WITH_ENTREZ_ID = re.compile(r"(.+?) \((\d+)\)|([^|]+)\|(\d+)")


@public_function
def read_bulk(
    path: Paths,
    *,
    format: str | None = None,
    samples: Sequence[str] | None = None,
    log2_pseudocount: float | None = None,
    genes: Literal["auto", "rows", "columns"] = "auto",
    repeated: Literal["sum", "mean", "first"] = "sum",
    sheet: str | int | None = None,
    decimal: Literal[".", ","] | None = None,
    encoding: str = "utf-8-sig",
) -> ad.AnnData:
    r"""Read bulk RNA-seq or microarray expression: a table of genes x samples, or one file per sample.

    Parameters
    ----------
    path
        One file, several, or a dict of sample names and files: CSV, TSV or GCT, gzipped or not, or a spreadsheet.
    format
        "gdc", "salmon", "rsem", "kallisto", "star", "htseq", "depmap", or "table" for any other. By default it is
        recognized from the column names; see :doc:`/reading`.
    samples
        The columns that are samples. By default all numeric columns except gene annotations. For files of one
        sample, the quantity to read, such as "NumReads".
    log2_pseudocount
        States that the file contains ``log2(x + log2_pseudocount)``, and returns x. UCSC Xena gives it as the unit: 1
        for ``log2(norm_count+1)``, 0.001 for ``log2(tpm+0.001)``. DepMap uses 1.
    genes
        The axis of the genes. "auto" selects the rows, unless the header has gene names, as DepMap's does.
    repeated
        How to combine different rows of one gene, on the linear scale. Exact copies of a row count once.
    sheet
        The sheet of a spreadsheet, by name or index. Needed only if several contain numbers.
    decimal
        The decimal mark. Needed only if no number shows whether 1,234 has decimals or thousands.
    encoding
        The text encoding.

    Returns
    -------
    Samples x genes as float32 in `.X`, with NaN for missing values, and annotations in `.var` and `.obs`. For files of
    one sample, `.X` is TPM if they have it and else unstranded counts, and their other quantities are `.layers`.

    Examples
    --------
    >>> import tempfile
    >>> import cytostate as cs, pandas as pd
    >>> with tempfile.TemporaryDirectory() as directory:
    ...     pd.DataFrame({"tumour": [3, 0]}, index=["ESR1", "KRT5"]).to_csv(f"{directory}/xena.tsv", sep="\t")
    ...     cs.io.read_bulk(f"{directory}/xena.tsv", log2_pseudocount=1).X.tolist()
    [[7.0, 0.0]]
    """
    check_choice("genes", genes, ["auto", "rows", "columns"])
    check_choice("repeated", repeated, ["sum", "mean", "first"])
    check_choice("format", format, [None, *BULK_FORMATS])
    files, formats = name_files(path, FILE_SUFFIX), set()
    parts: list[ad.AnnData] = []
    for name, file_path in track_progress(files.items(), "Reading") if len(files) > 1 else files.items():
        file, source = TableFile(file_path, encoding, decimal, sheet), file_path.name
        formats.add(bulk_format := resolve_bulk_format(file, format))
        if len(formats) > 1:
            raise InputError(f"{source} has a different format from the previous files. Read each format separately.")
        values, obs, var = read_bulk_table(file, bulk_format, as_names(samples), genes)
        if log2_pseudocount is not None:
            values = _invert_log2(values, log2_pseudocount, source)
        if (is_summary := var.index.str.match(SUMMARY_ROW)).any():
            values, var = values[:, ~is_summary], var[~is_summary]
        if not (var := _name_genes(var, source)).index.is_unique:
            values, var = _combine_repeated(values, var, repeated, source, is_linear=log2_pseudocount is not None)
        layers = dict(zip(obs.index[1:], values[1:, None], strict=True)) if bulk_format.quantities else {}
        values, obs = (values[:1], pd.DataFrame(index=[name])) if bulk_format.quantities else (values, obs)
        names = pd.Index([*(label for part in parts for label in part.obs_names), *obs.index])
        if not names.is_unique:
            raise InputError(
                f"{source} repeats the samples {format_items(names[names.duplicated()].unique())}. Give each a unique "
                "name; or, if these are genes, pass genes='rows' or genes='columns'."
            )
        parts.append(ad.AnnData(np.ascontiguousarray(values), obs, var, layers=layers))
    adata = parts[0] if len(parts) == 1 else ad.concat(parts, join="outer", merge="same")
    if n_missing := np.count_nonzero(np.isnan(adata.X)):
        warn_user(
            f"{format_items(files)}: {n_missing:,} missing values are NaN in .X. Impute them, or drop their genes."
        )
    return adata


def _invert_log2(values: Array, pseudocount: float, source: str) -> Array:
    if isinstance(pseudocount, bool) or not 0 <= pseudocount < np.inf:
        raise InputError(f"log2_pseudocount must be the number that was added, such as 1; got {pseudocount!r}.")
    minimum, maximum = np.nanmin(values), np.nanmax(values)
    if maximum > _MAX_LOG2:
        raise InputError(f"{source} has values up to {maximum:g}, which are not logarithms. Omit log2_pseudocount.")
    if minimum < (floor := np.log2(pseudocount) if pseudocount else -np.inf) - 0.01:
        raise InputError(
            f"{source} contains {minimum:g}, which is less than log2({pseudocount:g}). If it stands for 0, pass "
            f"log2_pseudocount={2.0**minimum:.3g}. Centered values cannot be inverted."
        )
    # Zeros would otherwise keep the file's rounding error.
    return np.where(values < floor + 1e-4, np.float32(0), np.exp2(values) - np.float32(pseudocount))


def _name_genes(var: pd.DataFrame, source: str) -> pd.DataFrame:
    """Split Entrez ids from the gene names, and restore symbols that were converted to dates."""
    names = var.index.tolist()
    if 2 * sum(map(bool, matches := list(map(_SYMBOL_WITH_ENTREZ_ID.fullmatch, names)))) > len(names):
        pairs = [(m[1] or m[3], m[2] or m[4]) if m else (name, None) for name, m in zip(names, matches, strict=True)]
        names = [entrez_id if symbol == "?" and entrez_id else symbol for symbol, entrez_id in pairs]
        var = var.assign(entrez_id=pd.Categorical([entrez_id for _, entrez_id in pairs]))
    return var.set_axis(pd.Index(restore_gene_symbols(names, source, var), dtype=str))


def _combine_repeated(
    values: Array, var: pd.DataFrame, method: str, source: str, *, is_linear: bool
) -> tuple[Array, pd.DataFrame]:
    is_first, is_repeated = ~var.index.duplicated(), var.index.duplicated(keep=False)
    rows = pd.DataFrame(values[:, is_repeated].T, index=var.index[is_repeated])
    rows = rows[~rows.reset_index().duplicated().to_numpy()]
    combined, var, genes = values[:, is_first], var[is_first], rows.index[rows.index.duplicated()].unique()
    if len(genes) and method != "first":
        is_log = np.nanmin(values) < 0 or (np.nanmax(values) < 25 and bool((values % 1 > 0).any()))
        if method == "sum" and is_log and not is_linear:
            raise InputError(
                f"{source} repeats the genes {format_items(genes)}, and its values look like logarithms, which cannot "
                "be summed. Pass log2_pseudocount, or repeated='mean' or 'first'."
            )
        groups = rows.loc[genes].groupby(level=0)
        merged = groups.sum(min_count=1) if method == "sum" else groups.mean()
        combined[:, var.index.get_indexer(merged.index)] = merged.to_numpy().T
    if len(genes):
        warn_user(f"{source} has several different rows for {format_items(genes)}. Used their {method}; see repeated=.")
    return combined, var
