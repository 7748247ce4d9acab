"""Read gene sets from GMT and GMX files."""

import csv
import io
import re
from itertools import chain, zip_longest
from pathlib import Path

from cytostate._api import public_function
from cytostate._errors import InputError

from ._gene_dates import restore_gene_symbols
from ._table import PathLike, open_text

_DESCRIPTION = re.compile(r"(?i)|n/?a|none|null|https?://.*|.*[\s:_].*|[a-z-]{1,6}\d{3,}|[a-z]{7,}")
_GMX_DESCRIPTION = re.compile(r"(?i)|na|https?://.*")
# Human symbols and Ensembl ids, mouse symbols, and Entrez ids.
_GENE_STYLES = [re.compile(r"[A-Z](orf|[A-Z\d.-])+"), re.compile(r"[A-Z][a-z][a-z\d.-]*"), re.compile(r"\d+")]


@public_function
def read_gmt(
    path: PathLike, *, has_descriptions: bool | None = None, encoding: str = "utf-8-sig"
) -> dict[str, list[str]]:
    r"""Read gene sets from a GMT file, as MSigDB serves them: on each line a name, a description and the genes.

    Lines without genes are skipped, a gene that is repeated in a set counts once, and symbols that a spreadsheet
    converted to dates are restored.

    Parameters
    ----------
    path
        The file, which may be gzipped. Its fields are separated by tabs, or, if it has none, by semicolons or commas.
        A ``.gmx`` file has one set per column.
    has_descriptions
        Whether the field after each name is a description. Needed only if these fields could be genes.
    encoding
        The text encoding.

    Returns
    -------
    The genes of each set by its name, both in file order.

    Examples
    --------
    >>> import pathlib, tempfile
    >>> import cytostate as cs
    >>> with tempfile.TemporaryDirectory() as directory:
    ...     _ = pathlib.Path(directory, "sets.gmt").write_text("T cell\t\tCD3D\tCD3E\n")
    ...     cs.io.read_gmt(f"{directory}/sets.gmt")
    {'T cell': ['CD3D', 'CD3E']}
    """
    path = Path(path).expanduser()
    with open_text(path, encoding) as file:
        text = file.read()
    delimiter = "\t" if "\t" in text else max(";,", key=text.count)
    try:
        lines = list(csv.reader(io.StringIO(text), delimiter=delimiter, skipinitialspace=True, strict=True))
    except csv.Error:  # GMT has no quoting, so a description may contain an unpaired quote
        lines = [line.split(delimiter) for line in text.split("\n")]
    rows = [list(map(str.strip, row)) for row in lines if any(row) and not row[0].startswith("#")]
    if ".gmx" in path.name.lower() or (len(rows) > 2 and all(map(_GMX_DESCRIPTION.fullmatch, rows[1]))):
        rows = [list(column) for column in zip_longest(*rows, fillvalue="")]
    rows = [row for row in rows if any(row[1:])]
    start = 2 if (_has_descriptions(rows, path.name) if has_descriptions is None else has_descriptions) else 1
    names = list(dict.fromkeys(chain.from_iterable(row[start:] for row in rows)))
    symbols = dict(zip(names, restore_gene_symbols(names, path.name), strict=True))
    gene_sets: dict[str, list[str]] = {}
    for row in rows:
        genes = list(dict.fromkeys(map(symbols.__getitem__, filter(None, row[start:]))))
        if genes and (not row[0] or gene_sets.setdefault(row[0], genes) != genes):
            problem = f"repeats the name {row[0]!r} with other genes" if row[0] else "has no name"
            raise InputError(f"In {path.name}, the set that starts with {genes[0]!r} {problem}. Give it a unique name.")
    if not gene_sets:
        raise InputError(f"{path.name} has no gene set. A line needs a name, a description and genes, between tabs.")
    return gene_sets


def _has_descriptions(rows: list[list[str]], source: str) -> bool:
    """Return whether the second fields are descriptions, and raise if they could also be genes."""
    genes = set(chain.from_iterable(row[2:] for row in rows))
    style = max(_GENE_STYLES, key=lambda pattern: sum(map(bool, map(pattern.fullmatch, genes))))
    fields = [row[1] for row in rows if row[1] not in row[0] and style.fullmatch(row[1])]
    fields = [field for field in fields if field in genes or field[:3] == "ENS" or not _DESCRIPTION.fullmatch(field)]
    if 2 * len(fields) <= len(rows) or (len(rows) > 1 and len(set(fields)) == 1 and fields[0] not in genes):
        return True
    if genes.isdisjoint(fields) or not genes.isdisjoint(row[0] for row in rows):
        raise InputError(
            f"In {source}, the second fields, such as {fields[0]!r}, could be descriptions or genes. Pass "
            "has_descriptions=True or False. If each column is one set (GMX format), rename the file to .gmx."
        )
    return False
