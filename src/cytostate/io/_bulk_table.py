"""Read one file of bulk expression, and decide which of its columns are samples."""

import re
from typing import Any

import numpy as np
import pandas as pd

from cytostate._errors import InputError
from cytostate._messages import format_items, warn_user
from cytostate._numerics.blocks import Array
from cytostate._results.keys import make_column_keys

from ._bulk_formats import ANNOTATION_COLUMN, BULK_FORMATS, BulkFormat
from ._layout import GENE_HEADER, ID_HEADER, SAMPLE_HEADER
from ._numbers import MISSING_VALUES, is_number
from ._table import SUMMARY_LABEL, ColumnType, TableFile, check_columns

_GENE_NAME = re.compile(r"[A-Z][\w.-]* \(\d+\)|ENS[A-Z]*G\d{11}.*|(?i:ACTB|GAPDH|TP53|ESR1|ERBB2|EGFR|PTPRC|MKI67|B2M)")
_UNIT = re.compile(r"(?i)(?<![a-z])(count|tpm|fpkm|rpkm|cpm)s?(?![a-z])")
_INDEX_HEADER = re.compile(r"|X(\.\d)?|\.\.\.\d|Unnamed: [\d.]+|index")  # as R and pandas name row numbers
_INTERVAL_BOUNDS = ("start", "end", "stop")  # coordinates, or the names of samples in a time course
_GENOMIC_COLUMN = re.compile(r"(gene)?(chr|chrom|chromosome.*|seqnames?|strand|width)")
_MIN_GENES_TO_CORRELATE = 2000


def resolve_bulk_format(file: TableFile, name: str | None) -> BulkFormat:
    """Return the format `name`, or else the first whose signature `file` has. Name the columns if it has no header."""
    candidates = [BULK_FORMATS[name]] if name else list(BULK_FORMATS.values())
    if any(file.names):
        matches = [f for f in candidates if not f.headerless_names and set(f.signature) <= set(file.names)]
    else:
        labels = file.read_columns({0: "text"})[0].categories
        matches = [
            f for f in candidates if len(f.headerless_names) == len(file.names) and (name or f.summary_row in labels)
        ]
    if not matches:
        problem = f"does not have the columns of format={name!r}" if name else "has no header. Add a line of names"
        raise InputError(f"{file.path.name} {problem}. Its first row is {format_items(file.layout.rows[0])}.")
    file.names = list(matches[0].headerless_names) or file.names
    return matches[0]


def read_bulk_table(
    file: TableFile, bulk_format: BulkFormat, samples: list[str], genes: str
) -> tuple[Array, pd.DataFrame, pd.DataFrame]:
    """Return the values, (n_samples, n_genes) float32, and the annotations of the samples and of the genes."""
    names, source, gct_shape = file.names, file.path.name, file.layout.gct_shape
    genes = bulk_format.genes if genes == "auto" else genes
    if samples and genes == "columns":
        raise InputError(f"samples= selects columns, but the samples of {source} are rows. Subset the result instead.")
    file_quantities = [name for name in bulk_format.quantities if name in names]
    selected = samples or file_quantities or (list(filter(None, names[1 + gct_shape[2] :])) if gct_shape else [])
    check_columns(selected, names, source)
    label, start = _find_label_column(file, bulk_format)
    columns, value_columns = _read_columns(file, label, start, {name: i for i, name in enumerate(selected)})
    id_columns = [values for j, values in columns.items() if j != label and ID_HEADER.fullmatch(names[j])]
    labels = _fill_labels(columns.pop(label), [ids for ids in id_columns if isinstance(ids, pd.Categorical)], source)
    if gct_shape and gct_shape[0] != len(labels):
        warn_user(f"{source} declares {gct_shape[0]} rows, but has {len(labels)} with values. It may be truncated.")
    values = np.array([columns.pop(j) for j in value_columns], dtype=np.float32)
    fields = [(names[j], _parse_annotation(v)) for j, v in columns.items() if names[j] and not pd.isna(v).all()]
    rows = _make_frame(fields, labels)
    fields = [(row[label].removeprefix("!Sample_"), [row[j] for j in value_columns]) for row in file.layout.annotations]
    header = _make_frame(fields, pd.Index([names[j] for j in value_columns]))
    if bulk_format.row_filter in rows:
        is_default = (rows[bulk_format.row_filter] == "Yes").to_numpy()
        values, rows = values[:, is_default], rows[is_default]
    is_auto = genes == "auto" and not samples
    if genes == "columns" or (is_auto and _has_genes_in_header(header.index, rows.index, names[label], source)):
        return values.T, rows, header
    if not selected:
        _check_sample_columns(values, header.index, source)
    return values, header, rows


def _read_columns(
    file: TableFile, label: int, start: int, selected: dict[str, int]
) -> tuple[dict[int, Any], list[int]]:
    """Return all columns, and the indices of those with expression values: `selected`, in its order, if not empty."""
    names, keys = file.names, [re.sub(r"[\W_]", "", name.lower()) for name in file.names]
    types: dict[int, ColumnType] = {label: "text"}
    for j in range(start, len(names)):
        is_annotation = names[j] not in selected if selected else ANNOTATION_COLUMN.fullmatch(keys[j])
        is_value = selected or (file.is_numeric[j] and keys[j] not in _INTERVAL_BOUNDS)
        types.setdefault(j, "text" if is_annotation else "float32" if is_value else "auto")
    columns = file.read_columns(types)
    for j, values in columns.items():
        is_text = types[j] == "auto" and isinstance(values, pd.Categorical)
        if is_text and 2 * sum(map(is_number, values.categories)) > len(values.categories):
            raise InputError(f"In {file.path.name}, {names[j]!r} mixes numbers and text. Correct it, or pass samples=.")
    numeric = [j for j, values in columns.items() if isinstance(values, np.ndarray)]
    bounds = [j for j in numeric if keys[j] in _INTERVAL_BOUNDS and not selected]
    is_interval = np.diff(bounds).tolist() == [1] and (columns[bounds[0]] < columns[bounds[1]]).all()
    if is_interval or any(map(_GENOMIC_COLUMN.fullmatch, keys)):
        numeric = [j for j in numeric if j not in bounds]
    if summaries := [j for j in numeric if SUMMARY_LABEL.fullmatch(names[j]) and not selected]:
        numeric = [j for j in numeric if j not in summaries]
        totals = [np.nansum(columns[j]) for j in numeric] or [np.nan]
        if not all(np.isclose(np.nansum(columns[j]), [sum(totals), np.mean(totals)], 0.01).any() for j in summaries):
            raise InputError(
                f"In {file.path.name}, {names[summaries[0]]!r} may be a sample or a summary. Pass samples=."
            )
    # An empty column is a sample without values if it has a name and follows one with values; otherwise it is padding.
    filled = [j for j in numeric if not np.isnan(columns[j]).all()]
    numeric = sorted({*filled, *(j for j in numeric if names[j] and filled and j > filled[0])})
    if not numeric or not all(names[j] for j in numeric):
        problem = "a column of values without a name" if numeric else "no column of values"
        raise InputError(f"{file.path.name} has {problem}. Its header is {format_items(names, 20)}; see samples=.")
    return columns, sorted(numeric, key=lambda j: selected.get(names[j], 0))


def _make_frame(fields: list[tuple[str, Any]], index: pd.Index) -> pd.DataFrame:
    keys = make_column_keys(name for name, _ in fields)
    return pd.DataFrame({key: values for key, (_, values) in zip(keys, fields, strict=True)}, index)


def _find_label_column(file: TableFile, bulk_format: BulkFormat) -> tuple[int, int]:
    """Return the indices of the column of row names, and of the first column after those of row numbers."""
    names, samples = file.names, file.samples
    id_columns = [j for j, name in enumerate(names) if file.is_text[j] and ID_HEADER.fullmatch(name)]
    has_row_numbers = samples[0][:1] in (["0"], ["1"]) and not GENE_HEADER.fullmatch(names[0])
    start = int(has_row_numbers and len(names) > 2 and file.is_text[1])
    if id_columns and all(file.is_numeric[j] and _INDEX_HEADER.fullmatch(names[j]) for j in range(id_columns[0])):
        is_consecutive = len(set(np.diff(pd.to_numeric(samples[0], errors="coerce")))) == 1 and has_row_numbers
        # Other numbers before a column of symbols are Entrez ids.
        start = id_columns[0] if is_consecutive or "symbol" not in names[id_columns[0]].lower() else 0
    if bulk_format.label_column is not None:
        return names.index(bulk_format.label_column), start
    for j in range(start, len(names)):
        has_ids = j == start and (not names[j] or ID_HEADER.fullmatch(names[j]))
        if file.is_text[j] or (has_ids and (names[j] or any(map(str.isdecimal, samples[j])))):
            # A chromosome or a class of genes may precede the names.
            is_class = len(set(samples[j])) < len(samples[j]) or _GENOMIC_COLUMN.fullmatch(names[j].lower())
            return id_columns[0] if id_columns and is_class and not has_ids else j, start
    raise InputError(
        f"{file.path.name} has no column of names: {format_items(file.names)} contain numbers. "
        "Add one; if the first column contains ids, name it 'gene' or 'sample'."
    )


def _fill_labels(column: pd.Categorical, id_columns: list[pd.Categorical], source: str) -> pd.Index:
    """Return the row names. A missing one is replaced by the row's id in another column, or numbered if it is NA."""
    labels = np.asarray(column, dtype=object)
    for i in np.flatnonzero(column.isna() | column.isin([*MISSING_VALUES, "?"])):
        ids = [ids[i] for ids in id_columns if not pd.isna(ids[i]) and ids[i] not in MISSING_VALUES]
        if not ids and pd.isna(labels[i]):
            raise InputError(f"In {source}, data row {i + 1} has values but no name. Name or delete it.")
        labels[i] = ids[0] if ids else f"{labels[i]}_{i + 1}"
    return pd.Index(labels, dtype=str)


def _parse_annotation(column: Any) -> Any:
    try:
        return pd.to_numeric(np.where(pd.Index(column).isin(MISSING_VALUES), np.nan, np.asarray(column)))
    except ValueError:
        return column


def _has_genes_in_header(header: pd.Index, labels: pd.Index, label_header: str, source: str) -> bool:
    """Return whether the columns are genes, and raise if the evidence is weak or contradictory."""
    n_in_header = sum(map(bool, map(_GENE_NAME.fullmatch, header)))
    n_in_labels = n_in_header and sum(map(bool, map(_GENE_NAME.fullmatch, labels)))
    is_wide = len(header) > len(labels)
    if n_in_labels >= n_in_header or (GENE_HEADER.fullmatch(label_header) and (n_in_header < 3 or not is_wide)):
        return False
    if n_in_labels or not (is_wide or n_in_header >= min(4, len(header)) or SAMPLE_HEADER.fullmatch(label_header)):
        raise InputError(
            f"In {source}, the genes could be the columns ({format_items(header, 4)}) or the rows "
            f"({format_items(labels, 4)}). Pass genes='columns' or genes='rows'."
        )
    return True


def _check_sample_columns(values: Array, names: pd.Index, source: str) -> None:
    """Raise if the columns have different units, or if some do not resemble the transcriptomes in the others."""
    units = {match[1].lower() for name in names if (match := _UNIT.search(name))}
    problem = f"have different units ({format_items(sorted(units))})" if len(units) > 1 else ""
    if len(names) > 2 and values.shape[1] >= _MIN_GENES_TO_CORRELATE:
        ranks = pd.DataFrame(values[:, :: values.shape[1] // 500].T).rank().fillna(0).to_numpy()
        with np.errstate(all="ignore"):
            correlations = np.corrcoef(np.median(ranks, axis=1), ranks.T)[0, 1:]
        # A failed library also correlates weakly, but most of its values are 0.
        is_outlier = (correlations < 0.4) & (np.count_nonzero(values, axis=1) > 0.9 * values.shape[1])
        if is_outlier.any() and np.nanmedian(correlations) > 0.8:
            problem = f"include {format_items(names[is_outlier])}, which do not correlate with the others"
    if problem:
        raise InputError(f"The numeric columns of {source} {problem}. Pass samples= from: {format_items(names, 40)}.")
