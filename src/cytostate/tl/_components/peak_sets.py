"""Sets of peaks that overlap the intervals of BED files, for `tl.enrich`."""

from collections.abc import Mapping
from pathlib import Path

import numpy as np
import pandas as pd

from cytostate._domain.peaks import normalize_chromosome_names, parse_peak_intervals
from cytostate._errors import InputError
from cytostate._messages import format_items
from cytostate._numerics.blocks import Array

_BED_SUFFIXES = (".bed", ".narrowpeak", ".broadpeak")


def get_bed_paths(gene_sets: object) -> dict[str, Path]:
    """Return the BED paths by set name if `gene_sets` is such a path, or a list or dict of them; else an empty dict."""
    if isinstance(gene_sets, Mapping):
        paths = list(gene_sets.values())
    else:
        paths = list(gene_sets) if isinstance(gene_sets, list | tuple) else [gene_sets]
    if not all(isinstance(p, str | Path) and str(p).lower().removesuffix(".gz").endswith(_BED_SUFFIXES) for p in paths):
        return {}
    stems = (Path(Path(path).name.removesuffix(".gz")).stem for path in paths)
    named = dict(zip(map(str, gene_sets) if isinstance(gene_sets, Mapping) else stems, map(Path, paths), strict=True))
    if len(named) < len(paths):
        raise InputError("Several BED files have the same file name. Pass gene_sets as a dict {name: path}.")
    return named


def find_overlapping_peaks(peak_names: Array, path: Path) -> Array:
    """Return the indices of the peaks that share at least one base with an interval of a BED file."""
    peaks, intervals = parse_peak_intervals(peak_names), _read_bed(path)
    peak_chromosomes, chromosomes = (normalize_chromosome_names(table["chrom"]) for table in (peaks, intervals))
    shared_chromosomes = set(peak_chromosomes) & set(chromosomes)
    if not shared_chromosomes:
        raise InputError(
            f"{path} has the chromosomes {format_items(intervals['chrom'].unique(), 4)}, but the peaks have "
            f"{format_items(peaks['chrom'].unique(), 4)}. Use the same genome assembly and chromosome names."
        )
    is_overlapping = np.zeros(len(peaks), dtype=bool)
    for chromosome in shared_chromosomes:
        mask, targets = peak_chromosomes == chromosome, intervals[chromosomes == chromosome]
        # Intervals are half-open: those that start before a peak's end, minus those that end by its start, overlap it.
        n_started = np.searchsorted(np.sort(targets["start"]), peaks["end"][mask])
        is_overlapping[mask] = n_started > np.searchsorted(np.sort(targets["end"]), peaks["start"][mask], side="right")
    return np.flatnonzero(is_overlapping)


def _read_bed(path: Path) -> pd.DataFrame:
    lines = pd.read_csv(path, sep="\0", names=["line"], dtype=str, quoting=3, encoding_errors="replace")["line"]
    lines = lines[~lines.str.match(r"#|(track|browser|chrom|chr|seqnames)\s")]
    table = lines.str.extract(r"^(?P<chrom>\S+)\s+(?P<start>\d[\d.e+]*)\s+(?P<end>\d[\d.e+]*)(?:\s|$)")
    if (is_invalid := table["chrom"].isna()).any() or table.empty:
        raise InputError(
            f"{path} is not a BED file: each line must start with a chromosome, a start and an end. "
            f"Invalid lines: {format_items(lines[is_invalid], 2)}."
        )
    return table.astype({"start": float, "end": float})  # R writes 100000 as 1e+05
