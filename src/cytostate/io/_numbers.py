"""Parse numbers with decimal commas, thousands separators and missing-value strings."""

import re

import pyarrow as pa
import pyarrow.compute as pc

MISSING_VALUES = ["", "NA", "N/A", "n/a", "na", "NaN", "nan", "NAN", "NULL", "null", "None", "#N/A", "-", "--", "---"]
_SEPARATORS = "' \N{NO-BREAK SPACE}\N{NARROW NO-BREAK SPACE}\N{RIGHT SINGLE QUOTATION MARK}"
_MINUS = "\N{MINUS SIGN}"
_NUMBER = re.compile(
    rf"(?i)[-+{_MINUS}]?((\d+|\d{{1,3}}([.,{_SEPARATORS}]\d{{3}})+)([.,]\d*)?|[.,]\d+|inf)(e[-+]?\d+)?"
)
_AMBIGUOUS = r"^[-+]?[1-9]\d{0,2}[%s]\d{3}$"


def is_number(field: str) -> bool:
    """Return whether `field` is a number with either decimal mark."""
    return _NUMBER.fullmatch(field) is not None


def infer_decimal_mark(values: pa.ChunkedArray) -> str | None:
    """Return the decimal mark that the strings in `values` determine, or `None`: 1,234 determines none."""
    values = values.filter(pc.invert(pc.match_substring_regex(values, _AMBIGUOUS % ".,")))
    for mark, other in (".,", ",."):
        pattern = rf"^[-+]?([\d{other}{_SEPARATORS}]*[{mark}]\d+([eE][-+]?\d+)?|\d{{1,3}}([{other}]\d{{3}}){{2,}})$"
        if pc.any(pc.match_substring_regex(values, pattern)).as_py():
            return mark
    return None


def find_ambiguous_number(values: pa.ChunkedArray, delimiter: str) -> str | None:
    """Return a value whose mark could be a decimal mark or a thousands separator."""
    # A point is ambiguous only with semicolons, or if 918 occurs beside 6.918: three fixed decimals give 918.000.
    is_point_ambiguous = delimiter == ";" or pc.any(pc.match_substring_regex(values, r"^[1-9]\d{0,2}$")).as_py()
    matches = values.filter(pc.match_substring_regex(values, _AMBIGUOUS % (".," if is_point_ambiguous else ",")))
    return matches[0].as_py() if len(matches) else None


def parse_numbers(values: pa.ChunkedArray, decimal: str) -> tuple[pa.ChunkedArray | None, int]:
    """Return trimmed strings as float64, or `None` and the index of the first value that is not a number."""
    values = pc.if_else(pc.is_in(values, pa.array(MISSING_VALUES)), None, pc.replace_substring(values, _MINUS, "-"))
    separator = "[" + _SEPARATORS + ("," if decimal == "." else ".") + "]"
    valid = rf"(?i)^[-+]?((\d+|[1-9]\d{{0,2}}({separator}\d{{3}})+)([{decimal}]\d*)?|[{decimal}]\d+|inf)(e[-+]?\d+)?$"
    if (index := pc.index(pc.match_substring_regex(values, valid), False).as_py()) >= 0:
        return None, index
    return pc.replace_substring(pc.replace_substring_regex(values, separator, ""), ",", ".").cast(pa.float64()), -1
