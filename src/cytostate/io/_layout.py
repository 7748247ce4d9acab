"""Locate the delimiter, the header and the first data row of a table."""

import csv
import re
from collections import Counter
from dataclasses import dataclass
from itertools import islice, takewhile
from typing import IO

from cytostate._errors import InputError

from ._numbers import MISSING_VALUES, is_number

_DELIMITERS = "\t;,| "  # in order of precedence
_COMMENT_PREFIXES = ("#", "!", '"#', '"!')
_MIN_HEAD_LINES, _MAX_HEAD_LINES, _MAX_HEAD_CHARACTERS, _N_SAMPLE_ROWS = 25, 150, 50_000, 8
_N_SAMPLE_COLUMNS, _MAX_DATA_ROWS_SEARCHED = 200, 3
GENE_HEADER = re.compile(r"(?i)(?!__)(.*[\W_])?(gene|probe|feature|entrez|ensembl|symbol)s?([\W_]?(id|name|symbol)s?)?")
SAMPLE_HEADER = re.compile(r"(?i)(sample|patient|cell|cell.?line)s?[\W_]?(id|name)?")
ID_HEADER = re.compile(rf"(?i){GENE_HEADER.pattern[4:]}|{SAMPLE_HEADER.pattern[4:]}|(.*[\W_])?(id|name|ref)|entrez.*")


@dataclass(frozen=True)
class TableLayout:
    """The structure of a table, from its first lines."""

    delimiter: str
    names: list[str]  # one per field of a data row; "" where the header has none, or if there is no header
    skip_rows: int  # the number of lines before the first data row
    annotations: list[list[str]]  # further header rows, which describe the columns
    rows: list[list[str]]  # a sample of the first data rows
    gct_shape: list[int]  # GCT only: the numbers of rows, samples, annotation columns and annotation rows


def read_layout(file: IO[str]) -> TableLayout:
    """Return the layout of a table. Titles, comments and blank lines may precede its header."""
    lines = [line.removeprefix("\N{ZERO WIDTH NO-BREAK SPACE}") for line in islice(file, 2)]
    is_gct = len(lines) == 2 and re.match(r'"?#1\.[23]\b', lines[0])
    gct_shape = [*map(int, re.findall(r"\d+", lines[1])), 1, 0][:4] if is_gct else []
    lines += islice(file, sum(gct_shape[3:]))
    n_lines = n_characters = 0
    while n_lines < (_MAX_HEAD_LINES if n_characters < _MAX_HEAD_CHARACTERS else _MIN_HEAD_LINES) and (
        line := file.readline()
    ):
        lines.append(line)
        if not line.startswith(_COMMENT_PREFIXES):
            n_lines, n_characters = n_lines + 1, n_characters + len(line)
    tail = [line for line in lines if re.search(r"\d", line) and not line.startswith(_COMMENT_PREFIXES)]
    samples = {delimiter: _select_data_rows(tail[-_N_SAMPLE_ROWS:], delimiter) for delimiter in _DELIMITERS}
    delimiter, sample = max(samples.items(), key=lambda item: len(item[1]))
    if not sample:
        raise InputError("it has no rows of numbers, separated by tabs, commas or semicolons")
    rows, width = [_split_line(line, delimiter) for line in lines], len(sample[0])
    header, skip_rows = (2, 3 + gct_shape[3]) if gct_shape else _find_header(rows, sample)
    names = [""] * width if header is None else rows[header]
    names = names if any(names[width:]) else names[:width]
    if len(names) == width - 1:  # R omits the header of the row names, unless the rows end in a delimiter
        names = ["", *names] if any(row[-1] for row in sample) else [*names, ""]
    body = [row for row in rows[skip_rows:] if len(row) == width and any(map(is_number, row))]
    if len(names) != width or not body:
        raise InputError(f"its header has {len(names)} fields, but its {len(body)} rows of numbers have {width}")
    geo_rows = [row for row in rows[:skip_rows] if len(row) == width and row[0].startswith("!Sample_")]
    annotations = geo_rows + [row for row in rows[(header or 0) + 1 : skip_rows] if len(row) == width]
    return TableLayout(delimiter, names, skip_rows, annotations, body[:: -(-len(body) // _N_SAMPLE_ROWS)], gct_shape)


def _split_line(line: str, delimiter: str) -> list[str]:
    return list(map(str.strip, next(csv.reader([line], delimiter=delimiter, skipinitialspace=True))))


def _select_data_rows(lines: list[str], delimiter: str) -> list[list[str]]:
    """Split `lines`, and return the rows that contain a number and have the most common field count."""
    rows = [_split_line(line, delimiter) for line in lines if delimiter in line]
    rows = [row for row in rows if len(row) > 1 and any(map(is_number, row))]
    widths = Counter(map(len, reversed(rows)))
    return [row for row in rows if len(row) == widths.most_common(1)[0][0]]


def _find_header(rows: list[list[str]], sample: list[list[str]]) -> tuple[int | None, int]:
    """Return the indices of the header row (`None` if there is none) and of the first row after all header rows."""
    width = len(sample[0])
    indices = range(1, width, -(-width // _N_SAMPLE_COLUMNS))
    numeric = [j for j in indices if 2 * sum(is_number(row[j]) for row in sample) >= len(sample)] or [0]
    candidates: dict[int, tuple[bool, ...]] = {}  # possible headers, with their criteria in order of precedence
    data_rows: list[int] = []
    for i, row in enumerate(rows):
        if not any(row) and not candidates:
            data_rows.clear()  # they were titles
        if len(row) < width - 1 or len(data_rows) == _MAX_DATA_ROWS_SEARCHED or row[0].startswith("!"):
            continue
        fields = row if len(row) >= width else ["", *row]
        values = [fields[j] for j in numeric if fields[j] not in MISSING_VALUES]
        is_filled, is_comment = 2 * len(values) > len(numeric), row[0].startswith("#")
        is_text = 2 * sum(not is_number(value) for value in values) > len(numeric)
        has_id_header = ID_HEADER.fullmatch(fields[0]) is not None
        # Sample names may be numbers, if the first field shows that this is not a data row.
        is_first, is_integer = not candidates and not data_rows, all(map(str.isdecimal, values))
        is_numbered = (is_first or is_integer) if has_id_header else (is_first and is_integer and not fields[0])
        if is_text or (is_filled and is_numbered):
            is_unique, has_next_row = len(set(values)) == len(numeric), any(map(any, rows[i + 1 : i + 2]))
            candidates[i] = (
                row is fields,
                is_unique,
                not is_comment,
                has_id_header,
                not fields[0],
                is_text,
                has_next_row,
            )
        elif is_filled and row is fields and not is_comment:
            data_rows.append(i)
    header = max(candidates, key=candidates.__getitem__, default=None)
    if header is None or (len(numeric) > 1 and min(data_rows, default=header) < header):
        return None, 0
    tied = [i for i, rank in candidates.items() if rank == candidates[header] and rows[i] != rows[header]]
    if tied and not ID_HEADER.fullmatch(rows[header][0]):
        raise InputError(f"line {header + 1} or line {tied[0] + 1} could be its header. Delete the other line")
    return header, header + len(list(takewhile(candidates.__contains__, range(header, len(rows)))))
