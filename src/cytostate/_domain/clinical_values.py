"""Parsing of clinical columns: missing-value placeholders, numbers stored as text, and response classes."""

import re
from typing import Any

import numpy as np
import pandas as pd

from cytostate._errors import InputError
from cytostate._messages import format_items, logger

MAX_GROUPS = 20

# As TCGA, the GDC, cBioPortal, spreadsheets, R and SAS write them.
_PLACEHOLDER = re.compile(
    r"\[?(|n/?a|n\.a\.?|#n/a|<na>|nan|null|unk|unknown|missing|discrepancy|indeterminate|inevaluable|unevaluable"
    r"|not[ _](available|applicable|assessed|done|evaluable|evaluated|known|reported)|'?--+|\.|\?)\]?"
    r"|\[(completed|pending)\]",
    re.IGNORECASE,
)
# Missing among numbers and response categories, but valid labels elsewhere: no treatment, ER-, neuroendocrine.
_CONTEXTUAL_PLACEHOLDERS = {"none", "-", "nd", "ne"}
_BOOLEANS = {"true": "1", "false": "0"}
_NUMBER_LIKE = re.compile(r"[<>≤≥=~ ]*[-+]?[\d.,]+ ?[+%]?")
_RECIST_SCALES = (
    {"cr", "pr", "sd", "pd"},
    {"complete response", "partial response", "stable disease", "progressive disease"},
    {"complete remission/response", "partial remission/response", "stable disease", "progressive disease"},
    {"complete response", "partial response", "stable disease", "clinical progressive disease"},
)


def mask_placeholders(column: pd.Series) -> pd.Series:
    """Replace placeholders such as "[Not Available]" by missing values."""
    if pd.api.types.is_numeric_dtype(column):
        return column
    placeholders = [value for value in column.dropna().unique() if _PLACEHOLDER.fullmatch(str(value).strip())]
    return column.mask(column.isin(placeholders)) if placeholders else column


def parse_labels(column: pd.Series) -> pd.Series:
    """Return a column as a categorical, without placeholders or surrounding white space. Text is never converted."""
    labels = mask_placeholders(column).astype("category").cat.remove_unused_categories()
    stripped = [label.strip() if isinstance(label, str) else label for label in labels.cat.categories]
    codes, categories = pd.factorize(pd.Index(stripped))
    return pd.Series(
        pd.Categorical.from_codes(np.append(codes, -1)[labels.cat.codes], categories, ordered=labels.cat.ordered),
        index=column.index,
    )


def has_numbers_only(column: pd.Series) -> bool:
    """Return whether `parse_numbers` accepts a column."""
    return not _convert_to_numbers(column)[1].any()


def parse_numbers(column: pd.Series) -> pd.Series:
    """Return a column as float64; raise `InputError`, naming the first value that is not a number or a placeholder."""
    numbers, is_invalid = _convert_to_numbers(column)
    if is_invalid.any():
        index = int(is_invalid.argmax())
        raise InputError(
            f"{column.name!r} must hold numbers, but is {column.iloc[index]!r} for {column.index[index]!r}. Correct "
            "such values, or convert the column with pd.to_numeric(errors='coerce'). For groups, add a text prefix."
        )
    return numbers


def parse_variable(column: pd.Series) -> pd.Series:
    """Return a column that may hold numbers or labels as float64 or as a categorical.

    Numbers stored as text are numbers. A categorical remains one unless it holds such text with placeholders or with
    too many levels for groups, which is how a text column is read back from an h5ad file.
    """
    if pd.api.types.is_numeric_dtype(column):
        return parse_numbers(column)
    labels = parse_labels(column)
    levels, is_categorical = labels.cat.categories, isinstance(column.dtype, pd.CategoricalDtype)
    if is_categorical and levels.inferred_type != "string":
        return labels
    numbers, is_invalid = _convert_to_numbers(column)
    are_groups = len(levels) <= min(MAX_GROUPS, labels.count() / 2)
    merges_levels = numbers.nunique() < labels[numbers.notna()].nunique()
    if (are_groups and merges_levels) or any(re.fullmatch(r"0\d+", str(level)) for level in levels):
        return labels  # identifiers, such as "1.1" and "1.10", or "02"
    if is_invalid.any() or numbers.isna().all():
        # Numbers with a few entries such as ">89", or with decimal commas, must not become one group each.
        is_number_like = [_NUMBER_LIKE.fullmatch(str(level)) is not None for level in levels]
        return labels if are_groups or np.mean(is_number_like) <= 0.5 else parse_numbers(column)
    are_codes = numbers.dropna().isin(range(len(levels) + 1)).all()  # such as clusters or batches
    is_declared = is_categorical and numbers.count() == column.count() and (are_groups or are_codes)
    return labels if is_declared else numbers


def encode_classes(column: pd.Series, positive: Any, negative: Any) -> pd.Series:
    """Return float64 classes: 1 for the labels in `positive`, 0 for those in `negative`, and NaN for all others.

    Without `negative`, the other labels are negative only if there is just one, or if all are RECIST categories.
    """
    labels = column.astype(object).map(_normalize_label, na_action="ignore")
    positives, negatives = _normalize_labels(positive), _normalize_labels(negative)
    observed = set(labels[mask_placeholders(column).notna()])
    if not positives:
        if not observed - _CONTEXTUAL_PLACEHOLDERS <= {0, 1} or negatives - {0}:
            raise InputError(
                f"Pass the values of {column.name!r} to predict as positive=. "
                f"It holds {format_items(column.dropna().unique())}."
            )
        positives, negatives = {1}, {0}
    if positives & negatives:
        raise InputError(f"positive and negative both include {format_items(positives & negatives)}.")
    if not negatives:
        negatives = observed - positives
        if any(positives | (negatives - _CONTEXTUAL_PLACEHOLDERS) <= scale for scale in _RECIST_SCALES):
            negatives -= _CONTEXTUAL_PLACEHOLDERS
        elif len(negatives) > 1:
            raise InputError(
                f"Besides positive, {column.name!r} holds {format_items(column[labels.isin(negatives)].unique())}. "
                "Pass the values that form the other class as negative=; patients with any other value are left out."
            )
    is_labelled = labels.isin(positives | negatives)
    if n_unlabelled := int((column.notna() & ~is_labelled).sum()):
        logger.info("%d patients are left out: their %r is neither positive nor negative.", n_unlabelled, column.name)
    return labels.isin(positives).astype(np.float64).where(is_labelled)


def _convert_to_numbers(column: pd.Series) -> tuple[pd.Series, pd.Series]:
    """Return a column as float64, and the mask of the values that are neither numbers nor missing."""
    if pd.api.types.is_numeric_dtype(column):
        numbers = pd.Series(column.to_numpy(dtype=np.float64, na_value=np.nan), index=column.index)
        return numbers, pd.Series(False, index=column.index)
    codes, values = pd.factorize(mask_placeholders(column))
    texts = [str(value).strip().lower() for value in values]
    parsed = pd.to_numeric(pd.Series([_BOOLEANS.get(text, text) for text in texts], dtype=object), errors="coerce")
    numbers = pd.Series(np.append(parsed.to_numpy(dtype=np.float64), np.nan)[codes], index=column.index)
    has_value = np.array([*(text not in _CONTEXTUAL_PLACEHOLDERS for text in texts), False])  # code -1 is missing
    return numbers, numbers.isna() & has_value[codes]


def _normalize_labels(labels: Any) -> set[Any]:
    labels = labels if pd.api.types.is_list_like(labels) else [labels]
    return {_normalize_label(label) for label in labels if label is not None}


def _normalize_label(label: object) -> object:
    """Map the spellings of one label, such as "PD" and "pd ", or 1, "1.0" and True, to one value."""
    text = str(label).strip().lower()
    text = _BOOLEANS.get(text, text)
    return float(text) if re.fullmatch(r"-?\d+(\.0*)?", text) else text
