"""Parse delimited text, gzipped or not, and spreadsheets with the Arrow CSV reader."""

import csv
import gzip
import io
import os
import re
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import IO, Any, Literal, TypeAlias

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv

from cytostate._errors import InputError
from cytostate._messages import format_items
from cytostate._validation import check_choice, make_key_error

from ._layout import read_layout
from ._numbers import MISSING_VALUES, find_ambiguous_number, infer_decimal_mark, is_number, parse_numbers

PathLike: TypeAlias = str | os.PathLike[str]
Paths: TypeAlias = PathLike | Iterable[PathLike] | Mapping[str, PathLike]
# An "auto" column is float64 if all its values are numbers, and else text.
ColumnType: TypeAlias = Literal["float32", "float64", "text", "auto"]

_SPREADSHEET_SUFFIXES = (".xlsx", ".xlsm", ".xls", ".ods")
SUMMARY_LABEL = re.compile(r"(?i)(grand |sub)?(totals?|sum|mean|average):?")


def name_files(paths: Paths, suffix_pattern: str = r"\.[^.]*$") -> dict[str, Path]:
    """Name each file by the shortest end of its path, without `suffix_pattern`, that is unique."""
    if isinstance(paths, Mapping):
        files = {str(name): Path(path) for name, path in paths.items()}
    else:
        listed = [Path(path).expanduser() for path in ([paths] if isinstance(paths, str | os.PathLike) else paths)]
        stems = [re.sub(suffix_pattern, "", path.name.removesuffix(".gz"), count=1) for path in listed]
        parts = [Path(os.path.abspath(path.parent), stem).parts for path, stem in zip(listed, stems, strict=True)]
        if len(set(parts)) < len(parts):
            raise InputError("A file is listed twice, or two differ only in their extension. List each sample once.")
        n_parts = next(n for n in range(1, 100) if len({part[-n:] for part in parts}) == len(parts))
        files = {"_".join(part[-n_parts:]): path for part, path in zip(parts, listed, strict=True)}
    if not files:
        raise InputError("The list of paths is empty. Pass at least one file.")
    if directory := next(filter(Path.is_dir, files.values()), None):
        raise InputError(f"{directory} is a directory. Pass its files, as in sorted(Path(directory).glob('*.csv')).")
    return files


def check_columns(requested: list[str], names: list[str], source: str) -> None:
    """Raise if a requested column is not in `names`."""
    if missing := set(requested).difference(names):
        raise make_key_error(min(missing), f"the columns of {source}", names)


@contextmanager
def open_text(path: Path, encoding: str) -> Iterator[IO[str]]:
    """Open a text file, decompressing it if its name ends in .gz."""
    try:
        with (gzip.open if path.suffix.lower() == ".gz" else open)(path, "rt", encoding=encoding) as file:
            yield file
    except UnicodeError as error:
        raise InputError(
            f"{path.name} is not {encoding.removesuffix('-sig')} text. Save it as UTF-8, or pass its encoding, such as "
            "encoding='cp1252' for Excel on Windows or 'utf-16' for Excel's Unicode text."
        ) from error


class TableFile:
    """A table on disk. The constructor reads only its first lines, so that the caller can select columns by `names`."""

    def __init__(self, path: Path, encoding: str, decimal: str | None, sheet: str | int | None = None) -> None:
        check_choice("decimal", decimal, [None, ".", ","])
        self.path, self._decimal = path.expanduser(), decimal
        self._sheet = _read_sheet(self.path, sheet) if path.suffix.lower() in _SPREADSHEET_SUFFIXES else None
        self._encoding = encoding.removesuffix("-sig") if self._sheet is None else "utf-8"
        with open_text(self.path, encoding) if self._sheet is None else io.StringIO(self._sheet) as file:
            try:
                self.layout = read_layout(file)
            except UnicodeError:
                raise
            except (ValueError, csv.Error) as error:
                raise InputError(f"{path.name} cannot be read as a table: {error}.") from None
        self.names = self.layout.names
        self.samples = [
            [v for v in column if v not in MISSING_VALUES] for column in zip(*self.layout.rows, strict=True)
        ]
        # Both are False for a column whose first values are all missing.
        self.is_numeric = [2 * sum(map(is_number, values)) >= len(values) > 0 for values in self.samples]
        self.is_text = [bool(values) and not flag for values, flag in zip(self.samples, self.is_numeric, strict=True)]

    def read_columns(self, types: Mapping[int, ColumnType]) -> dict[int, Any]:
        """Return columns by index, as float arrays or categoricals, without empty rows and final summary rows."""
        numeric = [j for j, name in types.items() if name != "text" and (name != "auto" or self.is_numeric[j])]
        sample = pa.chunked_array([[value for j in numeric[:500] for value in self.samples[j]]], pa.string())
        decimal = self._decimal or infer_decimal_mark(sample)
        has_points = pc.any(pc.match_substring(sample, ".")).as_py()
        if not decimal and has_points and not find_ambiguous_number(sample, self.layout.delimiter):
            decimal = "."
        strings = dict.fromkeys(types, "string")
        # Without a known decimal mark, only integers can be parsed directly.
        numbers = {j: "int64" if not decimal else "float32" if types[j] == "float32" else "float64" for j in numeric}
        table = None
        with suppress(pa.ArrowInvalid, UnicodeError):
            table = self._parse_csv(strings | numbers, decimal or ".")
        if table is None:
            table = self._parse_strings(strings)
            decimal = self._decimal or self._infer_decimal_mark(table, numeric)
        table = _drop_rows_without_numbers(table, numeric)
        while len(table) and SUMMARY_LABEL.fullmatch(str(table.column(0)[-1].as_py()).strip()):
            table = table.slice(0, len(table) - 1)
        return {j: self._convert_column(table, j, name, decimal or ".") for j, name in types.items()}

    def _parse_csv(self, types: Mapping[int, str], decimal: str = ".", *, multiline: bool = False) -> pa.Table:
        def handle_invalid_row(row: Any) -> str:
            fields = (field.strip(' "') for field in row.text.split(self.layout.delimiter)[1:])
            return "error" if not row.text.startswith("#") and any(map(is_number, fields)) else "skip"

        source = str(self.path) if self._sheet is None else pa.py_buffer(self._sheet.encode())
        with pa.input_stream(source, compression="gzip" if self.path.suffix.lower() == ".gz" else None) as stream:
            return pyarrow.csv.read_csv(
                stream,
                pyarrow.csv.ReadOptions(
                    column_names=list(map(str, range(len(self.names)))),
                    skip_rows=self.layout.skip_rows,
                    block_size=min(max(2**20, 2**13 * len(self.names)), 2**28),
                    encoding=self._encoding,
                ),
                pyarrow.csv.ParseOptions(
                    delimiter=self.layout.delimiter,
                    newlines_in_values=multiline,
                    invalid_row_handler=handle_invalid_row,
                ),
                pyarrow.csv.ConvertOptions(
                    column_types={str(j): name for j, name in types.items()},
                    include_columns=list(map(str, types)),
                    null_values=MISSING_VALUES,
                    decimal_point=decimal,
                ),
            )

    def _parse_strings(self, types: Mapping[int, str]) -> pa.Table:
        """Parse all columns as trimmed strings, and drop repeated header rows."""
        try:
            table = self._parse_csv(types, multiline=True)
        except (pa.ArrowInvalid, UnicodeError) as error:
            hint = "Correct that row; if it is the last one, the file may be truncated"
            hint = hint if "columns, got" in str(error) else "Check encoding=, or save the file again"
            raise InputError(f"{self.path.name} cannot be parsed ({error}). {hint}.") from None
        table = pa.table([pc.utf8_trim_whitespace(values) for values in table.columns], table.column_names)
        is_name = [pc.equal(table[str(j)], self.names[j]).to_numpy() for j in list(types)[:20] if self.names[j]]
        return table.filter(~np.all(is_name, axis=0)) if is_name else table

    def _infer_decimal_mark(self, table: pa.Table, numeric: list[int]) -> str:
        values = pa.chunked_array([chunk for j in numeric for chunk in table[str(j)].chunks], pa.string())
        mark = infer_decimal_mark(values)
        if mark is None and (value := find_ambiguous_number(values, self.layout.delimiter)):
            raise InputError(
                f"In {self.path.name}, {value!r} could have decimals or thousands. Pass decimal=',' or decimal='.'."
            )
        return mark or "."

    def _convert_column(self, table: pa.Table, index: int, column_type: ColumnType, decimal: str) -> Any:
        values = table[str(index)]
        if values.type == pa.string():
            labels = pc.utf8_trim_whitespace(values)
            values, row = (None, -1) if column_type == "text" else parse_numbers(labels, decimal)
            if values is None and column_type in ("text", "auto"):
                encoded = pc.if_else(pc.equal(labels, ""), None, labels).combine_chunks().dictionary_encode()
                categories = pd.Index(encoded.dictionary.to_numpy(zero_copy_only=False), dtype=str)
                return pd.Categorical.from_codes(np.array(encoded.indices.fill_null(-1)), categories)
            if values is None:
                raise InputError(
                    f"In {self.path.name}, the column {self.names[index]!r} contains {labels[row].as_py()!r}, which is "
                    f"not a number (with the decimal mark {decimal!r}). It is in data row {row + 1}, which starts with "
                    f"{table.column(0)[row].as_py()!r}. Correct it, or write NA."
                )
        return values.to_numpy().astype(np.float32 if column_type == "float32" else np.float64, copy=False)


def _drop_rows_without_numbers(table: pa.Table, numeric: list[int]) -> pa.Table:
    is_empty = np.full(len(table), bool(numeric))
    for values in (table[str(j)] for j in numeric):
        is_string = values.type == pa.string()
        is_empty &= (pc.is_in(values, pa.array(MISSING_VALUES)) if is_string else values.is_null()).to_numpy()
        if not is_empty.any():
            return table
    return table.filter(~is_empty)


def _read_sheet(path: Path, sheet: str | int | None) -> str:
    """Return one sheet as tab-separated text, so that spreadsheets and text files share one parser."""
    from python_calamine import CalamineError, CalamineWorkbook

    try:
        book = CalamineWorkbook.from_filelike(io.BytesIO(path.read_bytes()))
    except CalamineError as error:
        raise InputError(f"{path.name} is not a spreadsheet ({error}). If it is text, rename it to .csv.") from None
    names = book.sheet_names
    if sheet is not None and sheet not in names and sheet not in range(len(names)):
        raise make_key_error(sheet, f"the sheets of {path.name}", names)
    selected = names if sheet is None else [names[sheet] if isinstance(sheet, int) else sheet]
    sheets = {name: book.get_sheet_by_name(name, load_merged_cells=False).to_python() for name in selected}
    numeric = [name for name, rows in sheets.items() if any(type(v) is float for row in rows for v in row[1:])]
    if len(numeric) > 1:
        raise InputError(f"{path.name} has several sheets of numbers: {format_items(numeric)}. Select one with sheet=.")
    csv.writer(text := io.StringIO(), delimiter="\t", lineterminator="\n").writerows(
        [repr(v).removesuffix(".0") if type(v) is float else " ".join(str(v).splitlines()) for v in row]
        for row in (sheets[numeric[0]] if numeric else max(sheets.values(), key=len))
    )
    return text.getvalue()
