"""Aggregation of observations to samples or patients, joined with a clinical table."""

import re
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass

import numpy as np
import pandas as pd
from scipy import sparse

from cytostate._data.container import Container, Mask
from cytostate._errors import InputError
from cytostate._numerics.blocks import Array
from cytostate._results.components import get_program_scope
from cytostate._results.features import list_score_keys, locate_feature, read_feature, read_scores
from cytostate._results.provenance import Provenance
from cytostate._results.store import EXCLUDED, check_not_orphaned, list_result_keys
from cytostate._validation import as_names, make_key_error

from .clinical_table import align_clinical_table
from .clinical_values import mask_placeholders, parse_labels, parse_variable
from .coordinates import list_sample_columns
from .group_metrics import GROUP_METRIC_METHODS, read_group_metrics

# A column named just "case" is more often a case-control status than an identifier.
PATIENT_COLUMN = re.compile(
    r"(patient|donor|subject|participant|individual)([ _.]?(id|key|barcode))?|case[ _.]?(submitter_)?(id|key|barcode)",
    re.IGNORECASE,
)
_MAX_LABELS = 100


@dataclass(frozen=True)
class Feature:
    """One value per sample."""

    name: str
    values: pd.Series  # float64, or a categorical for a sample-level label
    key: str | None = None  # the result that wrote it
    component: str | None = None
    contexts: Sequence[str] = ()  # the .obs columns that define where it is active


class Samples:
    """The samples of an object. Without a `sample_key`, each observation is one sample.

    `codes` holds the sample index of each observation in `mask`; `names`, `sizes` and `clinical` have a row per sample.
    """

    def __init__(
        self,
        container: Container,
        sample_key: str | None,
        mask_obs: Mask = None,
        clinical: pd.DataFrame | None = None,
        gene_symbols: str | None = None,
    ) -> None:
        self.container, self.sample_key, self._gene_symbols = container, sample_key, gene_symbols
        self._provenance = Provenance(container)
        self.mask = container.get_obs_mask(mask_obs)
        if sample_key is None:
            self.names = container.adata.obs_names[self.mask]
            self.codes = np.arange(len(self.names))
        else:
            groups = container.get_groups(sample_key, self.mask)
            self.names, self.codes = pd.Index(groups.labels, name=sample_key), groups.codes
        self.sizes = np.bincount(self.codes)
        self.clinical = (
            pd.DataFrame(index=self.names)
            if clinical is None
            else align_clinical_table(clinical, self.names, sample_key)
        )

    def get_features(self, keys: str | Sequence[str]) -> list[Feature]:
        """Return the features that `keys` denote, in order."""
        features = {feature.name: feature for key in as_names(keys) for feature in self._resolve_key(key)}
        if not features:
            raise InputError("keys is empty. Name a result, a component, a column of .obs or a gene.")
        return list(features.values())

    def has_column(self, name: str) -> bool:
        """Return whether the clinical table or `.obs` has this column."""
        return name in self.clinical.columns or self.container.has_column(name)

    def get_column(self, name: str) -> pd.Series:
        """Return a sample-level column of the clinical table or else `.obs`, without parsing its values."""
        if name in self.clinical.columns:
            return self.clinical[name]
        if not self.container.has_column(name):
            available = [*self.clinical, *self.container.list_column_names()]
            raise make_key_error(name, "the clinical table or .obs", available)
        column = self.container.get_column(name)
        values = self._collapse_if_constant(column)
        if values is None and (values := self._collapse_if_constant(mask_placeholders(column))) is None:
            raise InputError(
                f".obs[{name!r}] takes several values within one {self.sample_key!r}, so it does not describe "
                "whole samples. Use a finer sample_key, or leave observations out with mask_obs."
            )
        return values

    def get_variable(self, name: str) -> pd.Series:
        """Return a sample-level column, or the sample means of a numeric feature, as float64 or as a categorical."""
        if name in self.clinical.columns or (self.container.has_column(name) and not self._is_numeric(name)):
            return self._parse_column(self.get_column(name))
        return self._read_single_feature(name).values

    def _parse_column(self, column: pd.Series) -> pd.Series:
        is_identifier = PATIENT_COLUMN.fullmatch(str(column.name)) or column.name in [
            self.sample_key,
            *list_sample_columns(self.container),
        ]
        return parse_labels(column) if is_identifier else parse_variable(column)

    def _resolve_key(self, key: str) -> Iterator[Feature]:
        container, (column, _, label) = self.container, key.partition("=")
        metric_keys = list_result_keys(container.adata, *GROUP_METRIC_METHODS)
        check_not_orphaned(container, key)
        if key in list_score_keys(container):
            yield from self._average_scores(key)
        elif key in metric_keys:
            yield from self._average_group_metrics(key)
        elif key in self.clinical.columns:
            yield Feature(key, self.get_variable(key))
        elif container.has_column(name := key.removeprefix("obs:")) and not self._is_numeric(name):
            yield from self._summarize_text_column(name)
        elif label and container.has_column(column) and not container.has_column(key):
            yield _select_feature(self._compute_fractions(column), key, f"the labels of .obs[{column!r}]")
        elif result_key := next((name for name in metric_keys if key.startswith(f"{name}:")), None):
            yield from self._average_group_metrics(result_key, key.removeprefix(f"{result_key}:"))
        else:
            yield self._read_single_feature(key)

    def _summarize_text_column(self, name: str) -> Iterator[Feature]:
        """Yield a sample-level column itself; else the means of numbers stored as text, or each label's fraction."""
        column = self.container.get_column(name)
        if (constant := self._collapse_if_constant(column.where(column != EXCLUDED))) is not None:
            yield Feature(name, self._parse_column(constant), self._find_writer(name))
        elif column.nunique() > _MAX_LABELS and (parsed := parse_variable(column)).dtype == np.float64:
            yield Feature(name, self._average_values(parsed.to_numpy()))
        else:
            yield from self._compute_fractions(name)

    def _read_single_feature(self, name: str) -> Feature:
        location, unqualified = locate_feature(self.container, name, gene_symbols=self._gene_symbols)
        if location not in ("obs", "var"):
            return next(feature for feature in self._average_scores(location) if feature.component == unqualified)
        key = self._find_writer(unqualified) if location == "obs" else None
        return Feature(
            unqualified,
            self._average_values(read_feature(self.container, name, gene_symbols=self._gene_symbols)),
            key,
        )

    def _average_scores(self, key: str) -> Iterator[Feature]:
        scores = read_scores(self.container, key)
        means = self._average_columns(scores.to_numpy())
        for i, name in enumerate(scores):
            active, contexts = get_program_scope(self.container, key, i)
            values = means[i] if np.all(active) else self._average_values(np.where(active, scores[name], np.nan))
            yield Feature(f"{key}:{name}", values, key, name, contexts)

    def _compute_fractions(self, name: str) -> Iterator[Feature]:
        labels = pd.Categorical(self.container.get_column(name))
        occurs = np.bincount(labels.codes + 1, minlength=len(labels.categories) + 1)[1:] > 0
        levels = labels.categories[occurs & (labels.categories != EXCLUDED)]
        if len(levels) > _MAX_LABELS:
            raise InputError(f".obs[{name!r}] has {len(levels):,} labels; the limit for fractions is {_MAX_LABELS}.")
        codes, shape = labels.set_categories(levels).codes[self.mask], (len(self.names), len(levels))
        counts = np.bincount((self.codes * len(levels) + codes)[codes >= 0], minlength=np.prod(shape)).reshape(shape)
        fractions = counts / np.where(counts.any(axis=1), counts.sum(axis=1), np.nan)[:, None]
        key = self._find_writer(name)
        for level, values in zip(levels, fractions.T, strict=True):
            yield Feature(f"{name}={level}", pd.Series(values, index=self.names), key)

    def _average_group_metrics(self, key: str, metric: str | None = None) -> Iterator[Feature]:
        """Average the metrics of each cell's group, so that a patient's cores are weighted by cell count."""
        metrics = read_group_metrics(self.container, key)
        mask = metrics.obs_mask & self.mask
        groups = self.container.get_groups(metrics.groupby, mask)
        pairs, sizes = np.unique(groups.codes * len(self.names) + self.codes[mask[self.mask]], return_counts=True)
        if len(pairs) > len(groups):
            raise InputError(
                f"The groups of {key!r} span several samples, so a sample has no value of its own. "
                f"Run that call again with {metrics.argument}={self.sample_key!r}."
            )
        if metric is not None and metric not in metrics.table:
            raise make_key_error(metric, f"the metrics of {key!r}", metrics.table)
        table, samples = metrics.table.reindex(groups.labels), self.names[pairs % len(self.names)]
        for name in metrics.default_names if metric is None else [metric]:
            column = table[name].set_axis(samples)
            weights = (column.notna() * sizes).astype(float)
            if pd.api.types.is_numeric_dtype(column):
                values = (column * weights).groupby(level=0).sum() / weights.groupby(level=0).sum()
            else:  # the class that holds most of the sample's cells
                totals = weights.groupby([samples, column.to_numpy(dtype=object)]).sum().unstack()
                values = totals.idxmax(axis=1).astype("category")
            yield Feature(f"{key}:{name}", values.reindex(self.names), key)

    def _average_values(self, values: Array) -> pd.Series:
        return self._average_columns(values[:, None])[0]

    def _average_columns(self, values: Array) -> pd.DataFrame:
        """Return the mean of each column's finite values in each sample."""
        values = values if self.mask.all() else values[self.mask]
        n_obs, is_valid, counts = len(values), np.isfinite(values), self.sizes[:, None]
        membership = sparse.csc_array((np.ones(n_obs), self.codes, np.arange(n_obs + 1)), (len(self.names), n_obs))
        if not is_valid.all():
            values, counts = np.where(is_valid, values, 0), membership @ is_valid
        return pd.DataFrame(membership @ values / np.where(counts > 0, counts, np.nan), index=self.names)

    def _collapse_if_constant(self, column: pd.Series) -> pd.Series | None:
        """Return one value per sample, or `None` if the non-missing values differ within a sample."""
        column = column[self.mask]
        codes = pd.factorize(column)[0]
        is_valid = np.flatnonzero(codes >= 0)
        representatives = np.full(len(self.names), -1)
        representatives[self.codes[is_valid]] = is_valid
        if (codes[representatives][self.codes[is_valid]] != codes[is_valid]).any():
            return None
        return column.iloc[representatives].set_axis(self.names).where(representatives >= 0)

    def _is_numeric(self, name: str) -> bool:
        return bool(pd.api.types.is_numeric_dtype(self.container.get_column(name)))

    def _find_writer(self, column: str) -> str | None:
        return next(iter(self._provenance.find_writers(f"obs/{column}")), None)


def _select_feature(features: Iterable[Feature], name: str, description: str) -> Feature:
    features_by_name = {feature.name: feature for feature in features}
    if name not in features_by_name:
        raise make_key_error(name, description, features_by_name)
    return features_by_name[name]
