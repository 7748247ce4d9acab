"""Construction of GMDF's datasets and contexts from columns of `.obs`."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import pandas as pd

from cytostate._data.container import Groups
from cytostate._errors import InputError
from cytostate._messages import format_items, logger
from cytostate._methods.programs.design import SHARED, Design
from cytostate._numerics.blocks import Array
from cytostate._validation import check_count

MAX_DATASETS = 2000
MAX_FACTORS = 2500


def convert_to_strings(table: pd.DataFrame) -> pd.DataFrame:
    """Convert labels to the strings that a model stores and compares with those of new cells."""
    return table.astype(object).map(str)


def build_membership(datasets: pd.DataFrame, contexts: pd.DataFrame) -> Array:
    """Return datasets x contexts, bool: whether the dataset has the context's `value` in its `key` column."""
    member = np.zeros((len(datasets), len(contexts)), dtype=bool)
    for i, (key, value) in enumerate(zip(contexts["key"], contexts["value"], strict=True)):
        member[:, i] = datasets[key] == value
    return member


def build_design(
    datasets: Groups,
    context_keys: list[str],
    n_shared: int,
    n_specific: int | Mapping[str, int],
    penalty: float | Mapping[str, float],
) -> tuple[Design, pd.DataFrame]:
    """Return the design, with `n_shared` shared factors, and the table of its contexts."""
    if len(datasets) > MAX_DATASETS:
        raise InputError(
            f"{format_items(datasets.table.columns)} make {len(datasets):,} datasets; the limit is {MAX_DATASETS:,}. "
            "Name columns of labels, such as a cohort or a treatment, and not of measurements."
        )
    pairs = [(key, str(value)) for key in context_keys for value in datasets.table[key].cat.categories]
    contexts = pd.DataFrame(pairs, columns=["key", "value"])
    counts = _expand_per_context("n_specific", n_specific, contexts)
    contexts["n_programs"] = [check_count("n_specific", count, minimum=0) for count in counts]
    contexts["penalty"] = [_check_penalty(value) for value in _expand_per_context("penalty", penalty, contexts)]
    member = build_membership(convert_to_strings(datasets.table), contexts)
    # A context with every dataset, or the same datasets as an earlier context, is not identifiable.
    distinct = ~member.all(axis=0) & ~pd.DataFrame(member.T).duplicated().to_numpy()
    if not distinct.any():
        raise InputError(
            f"All cells have the same value in {format_items(context_keys)}, so no program can be context-specific. "
            "Name a column with two values or more; for a single dataset, use cs.tl.titan."
        )
    for context in contexts[~distinct].itertuples():
        logger.info("%s=%s has the same cells as another context, or all of them.", context.key, context.value)
    contexts = contexts[distinct].reset_index(drop=True)
    n_factors = n_shared + contexts["n_programs"].sum()
    if n_factors > MAX_FACTORS:
        raise InputError(
            f"{len(contexts):,} contexts would need {n_factors:,} programs in a run; the limit is {MAX_FACTORS:,}. "
            "Lower n_specific, or pass the finest column as sample_key instead of in context_keys."
        )
    factor_contexts = np.repeat(np.arange(SHARED, len(contexts)), [n_shared, *contexts["n_programs"]])
    return Design(member[:, distinct], factor_contexts, contexts["penalty"].to_numpy()), contexts


def _expand_per_context(argument: str, setting: Any, contexts: pd.DataFrame) -> list[Any]:
    """Expand a scalar or a dict to one value per context. A "column=value" key overrides a column key."""
    if not isinstance(setting, Mapping):
        return [setting] * len(contexts)
    names = (contexts["key"] + "=" + contexts["value"]).tolist()
    if unknown := [name for name in setting if name not in {*names, *contexts["key"]}]:
        raise InputError(f"{argument} names {format_items(unknown)}, but the contexts are {format_items(names)}.")
    values = [setting.get(name, setting.get(key)) for name, key in zip(names, contexts["key"], strict=True)]
    if None in values:
        raise InputError(f"{argument} has no entry for {names[values.index(None)]!r}. Add one for it or its column.")
    return values


def _check_penalty(value: Any) -> float:
    if not isinstance(value, int | float | np.number) or not 0 <= value < np.inf:
        raise InputError(f"penalty must be a number of at least 0; got {value!r}.")
    return float(value)
