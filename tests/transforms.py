"""The transforms that expression matrices commonly go through, with their correct inverses."""

from dataclasses import dataclass

import numpy as np

LOG_BASES = {"log1p": np.e, "log2": 2}


def normalize_total(counts, target_sum=1e6):
    return counts * (target_sum / counts.sum(axis=1, keepdims=True))


def divide_by_length(counts):
    return counts / np.random.default_rng(0).lognormal(0.7, 0.7, counts.shape[1])


def subtract_ambient(counts):
    """Subtract 10% of each library at the average profile, as SoupX does."""
    return np.maximum(counts - 0.1 * np.outer(counts.sum(axis=1), counts.sum(axis=0) / counts.sum()), 0)


def scale_genes(counts, *, center):
    logs = np.log1p(normalize_total(counts, 1e4))
    return (logs - center * logs.mean(axis=0)) / np.maximum(logs.std(axis=0), 1e-9)


UNITS = {
    "counts": lambda counts: counts,
    "ambient": subtract_ambient,
    "cpm": normalize_total,
    "cp10k": lambda counts: normalize_total(counts, 1e4),
    "tpm": lambda counts: normalize_total(divide_by_length(counts)),
    "fpkm": lambda counts: divide_by_length(normalize_total(counts)),
}
IRREVERSIBLE = {
    "scaled": lambda counts: scale_genes(counts, center=True),
    "scaled_uncentered": lambda counts: scale_genes(counts, center=False),
    "scaled_clipped": lambda counts: np.minimum(scale_genes(counts, center=False), 10),
    "clr": lambda counts: np.log1p(counts / np.exp(np.log1p(counts).mean(axis=0))),
    "arcsinh": lambda counts: np.arcsinh(counts / 5),
}


@dataclass(frozen=True)
class Pipeline:
    """A key of `UNITS` or `IRREVERSIBLE`, then optionally a log, a gene filter and rounding."""

    unit: str
    log: str | None = None
    gene_fraction: float = 1
    decimals: int | None = None

    @property
    def linear_scale(self):
        return "counts" if self.unit in ("counts", "ambient") else "linear"

    def get_gene_mask(self, counts):
        return np.random.default_rng(1).random(counts.shape[1]) < self.gene_fraction

    def transform_counts(self, counts):
        values = (UNITS | IRREVERSIBLE)[self.unit](counts)[:, self.get_gene_mask(counts)]
        values = values if self.log is None else np.log1p(values) / np.log(LOG_BASES[self.log])
        return (values if self.decimals is None else values.round(self.decimals)).astype(np.float32)

    def invert_log(self, values):
        return values if self.log is None else np.expm1(values.astype(np.float64) * np.log(LOG_BASES[self.log]))


def draw_pipelines(seed):
    """Return one pipeline for each unit, with a random log, gene filter and rounding."""
    rng = np.random.default_rng(seed)
    return [
        Pipeline(
            unit,
            [None, "log1p", "log2"][rng.integers(3)] if unit in UNITS else None,
            [1, 0.9, 0.6][rng.integers(3)],
            [None, 2, 3, 4][rng.integers(4)],
        )
        for unit in UNITS | IRREVERSIBLE
    ]
