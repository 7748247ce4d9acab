"""Restore gene symbols that a spreadsheet converted to dates."""

import re
from collections import Counter
from itertools import groupby, islice, pairwise, product, starmap
from operator import le, lt

import pandas as pd

from cytostate._messages import format_items, logger, warn_user

_MONTHS = {"mar": 3, "mär": 3, "mrz": 3, "sep": 9, "oct": 10, "okt": 10, "dec": 12, "dez": 12, "déc": 12}
_SYMBOLS_BY_DATE = {
    **{(3, day): [f"MARCH{day}", f"MARC{day}"] if day <= 2 else [f"MARCH{day}"] for day in range(1, 12)},
    **{(9, day): [f"SEPT{day}" if day < 15 else "SEP15"] for day in range(1, 16)},
    **{(10, day): [f"OCT{day}"] for day in range(1, 12)},
    **{(12, day): [f"DEC{day}"] for day in (1, 2)},
}
# Other symbols, and the human Entrez and Ensembl ids, of the genes that share a date.
_ALIASES = {
    "MARCH1": {"MARCHF1", "55016", "ENSG00000145416"},
    "MARCH2": {"MARCHF2", "51257", "ENSG00000099785"},
    "MARC1": {"MTARC1", "MOSC1", "64757", "ENSG00000186205"},
    "MARC2": {"MTARC2", "MOSC2", "54996", "ENSG00000117791"},
}
_MIN_SORTED_NAMES, _MAX_ASSIGNMENTS = 10, 1024
_TIME = r"(?:[ T]0?0:00(?::00)?)?"
_DAY_FIRST = re.compile(rf"(?i)(?P<day>\d\d?)[-./ ]+(?P<month>{'|'.join(_MONTHS)})[a-z]*\.?(?:[-/ ]\d{{2,4}})?")
_MONTH_FIRST = re.compile(r"(?P<month>Mar|Sep|Oct|Dec|Mär|Mrz|Okt|Dez)[- ](?P<day>\d\d?)")
_ISO_DATE = re.compile(rf"(\d{{4}})[-/](\d\d?)[-/](\d\d?){_TIME}")
_NUMERIC_DATE = re.compile(rf"(\d\d?)[-./](\d\d?)[-./]\d\d(?:\d\d)?{_TIME}")
_DATE_PREFIX = re.compile(rf"\d{{1,4}}[-./ ]|{_MONTH_FIRST.pattern}")


def restore_gene_symbols(names: list[str], source: str, annotations: pd.DataFrame | None = None) -> list[str]:
    """Replace dates by symbols. For table rows, ids in `annotations` and the sort order resolve ambiguous dates."""
    dates = {i: symbols for i, name in enumerate(names) if _DATE_PREFIX.match(name) and (symbols := _parse_date(name))}
    if not dates:
        return names
    others = [name for i, name in enumerate(names) if i not in dates]
    present = {name.upper() for name in others}
    for i, symbols in dates.items():
        ids = set() if annotations is None else {str(value).partition(".")[0] for value in annotations.iloc[i]}
        absent = [symbol for symbol in symbols if not present & {symbol, *_ALIASES.get(symbol, ())}]
        dates[i] = [symbol for symbol in symbols if ids & _ALIASES.get(symbol, set())] or absent or symbols
    if annotations is not None:
        dates |= _resolve_by_sort_order(names, dates, others)
    is_mouse = 2 * sum(name[1:] != name[1:].upper() for name in others) > len(others)
    restored, counts = list(names), Counter[str]()
    for i, symbols in dates.items():
        if len(symbols) == 1:
            restored[i] = symbols[0].capitalize() if is_mouse else symbols[0]
        elif count := counts[names[i]]:  # two genes with the same date are not one repeated gene
            restored[i] = f"{names[i]}_{count}"
        counts[names[i]] += 1
    logger.info(
        "%s: restored gene symbols that were saved as dates: %s.", source, format_items(restored[i] for i in dates)
    )
    if ambiguous := {f"{names[i]} ({' or '.join(symbols)})": None for i, symbols in dates.items() if len(symbols) > 1}:
        warn_user(
            f"{source} has gene symbols that a spreadsheet converted to dates: {format_items(ambiguous)}. Rename them."
        )
    return restored


def _resolve_by_sort_order(names: list[str], dates: dict[int, list[str]], others: list[str]) -> dict[int, list[str]]:
    """If the table is sorted by symbol, return the symbols that keep each run of dates in order."""
    if len(others) < _MIN_SORTED_NAMES or sum(starmap(le, pairwise(map(str.upper, others)))) < 0.9 * (len(others) - 1):
        return {}
    precedes = lt if len(set(others)) == len(others) else le
    resolved: dict[int, list[str]] = {}
    for _, group in groupby(enumerate(dates), lambda pair: pair[1] - pair[0]):
        run = [i for _, i in group]
        assignments = list(islice(product(*(dates[i] for i in run)), _MAX_ASSIGNMENTS))
        if run[0] == 0 or run[-1] == len(names) - 1 or len(assignments) == _MAX_ASSIGNMENTS:
            continue
        before, after = names[run[0] - 1].upper(), names[run[-1] + 1].upper()
        ordered = [
            symbols
            for symbols in assignments
            for key in (str, lambda name: re.sub(r"\d+", lambda digits: digits[0].zfill(9), name))  # or natural order
            if all(starmap(precedes, pairwise(map(key, [before, *symbols, after]))))
        ]
        resolved |= {i: sorted({row[j] for row in ordered}, reverse=True) for j, i in enumerate(run) if ordered}
    return resolved


def _parse_date(name: str) -> list[str]:
    """Return the gene symbols that a spreadsheet converts to the date `name`."""
    dates = []
    if match := _DAY_FIRST.fullmatch(name) or _MONTH_FIRST.fullmatch(name):
        dates = [(_MONTHS[match["month"].lower()], int(match["day"]))]
    elif match := _ISO_DATE.fullmatch(name):
        year, month, day = map(int, match.groups())
        # Some locales read SEPT2 as September 2002.
        dates = [(month, year - 2000), (month, 1)] if day == 1 and 2000 < year <= 2015 else [(month, day)]
    elif match := _NUMERIC_DATE.fullmatch(name):
        dates = [(int(match[1]), int(match[2])), (int(match[2]), int(match[1]))]
    return list(dict.fromkeys(symbol for date in dates for symbol in _SYMBOLS_BY_DATE.get(date, [])))
