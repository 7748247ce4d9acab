"""Survival analysis by component, score or label."""

from collections.abc import Sequence

import numpy as np
import pandas as pd

from cytostate._api import public_function
from cytostate._data.container import Container, Data, Mask
from cytostate._domain.clinical_values import MAX_GROUPS, has_numbers_only, parse_labels, parse_numbers
from cytostate._domain.replicates import check_unique_patients
from cytostate._domain.samples import Samples
from cytostate._errors import InputError
from cytostate._messages import format_items, warn_user
from cytostate._methods.clinical.design import NotTestableError, find_complete_rows, is_categorical
from cytostate._methods.clinical.survival import (
    COX_COLUMNS,
    FollowUp,
    compute_logrank_test,
    estimate_hazard_ratios,
    estimate_kaplan_meier,
    is_missingness_informative,
    split_groups,
)
from cytostate._results.serialization import serialize_params
from cytostate._results.store import Fields, Writer
from cytostate._validation import as_names

from .sample_tables import build_results_table, describe_feature, list_parent_keys

_MAX_ROWS_PER_OUTCOME = 50


@public_function
def survival(
    data: Data,
    keys: str | Sequence[str],
    *,
    time: str,
    event: str,
    sample_key: str | None = None,
    covariates: str | Sequence[str] | None = None,
    strata: str | None = None,
    split: float = 0.5,
    clinical: pd.DataFrame | None = None,
    mod: str | None = None,
    mask_obs: Mask = None,
    gene_symbols: str | None = None,
    key_added: str = "survival",
    copy: bool = False,
) -> "Data | None":
    """Run a survival analysis of each feature: Kaplan-Meier curves, the log-rank test and Cox regression.

    A patient counts once: rows that repeat a patient (by a column such as `patient`, or by TCGA barcodes) raise an
    error. Patients with a missing value, or a placeholder such as `[Not Available]`, are left out of that feature's
    analysis. A group of fewer than five patients gets its curve, but no test.

    Parameters
    ----------
    keys
        The features, each analysed by itself, as in :func:`cytostate.get.by_sample`.
    time
        The column, of `clinical` or `.obs`, with the time of the event or of the last follow-up. A time that is
        missing mainly for one event class, as `days_to_death` is, raises an error.
    event
        The column that is 1 or true for an event, and 0 or false for a censored patient.
    sample_key
        The column of `.obs` that names the patients, whose rows are averaged. By default each row is a patient.
    covariates
        Columns that the Cox model adjusts for.
    strata
        A column whose groups have their own baseline hazard, in the Cox model and the log-rank test.
    split
        The quantile that divides a number into "low" and "high" for the curves and the log-rank test.
    clinical
        A table with a row per patient, as in :func:`cytostate.get.by_sample`.

    Returns
    -------
    `None`, or the copy. It sets in `.uns[key_added]`:

    `table`
        A row per feature and level: the `hazard_ratio` (per standard deviation, or of `level` against `reference`)
        with `ci_low`, `ci_high`, `pvalue` and `fdr`; `logrank_statistic` and `logrank_pvalue`; `n_patients` and
        `n_events`; and a `note` where no estimate exists.
    `curves`
        A row per feature, `group` and `time`: `survival`, `ci_low`, `ci_high`, `at_risk`, `events` and `censored`.

    Examples
    --------
    >>> import cytostate as cs
    >>> cells = cs.datasets.tumours()
    >>> cs.tl.titan(cells, 4)
    >>> cs.tl.survival(cells, "titan", time="months", event="died", sample_key="tumour")
    >>> cells.uns["survival"]["table"]["n_patients"].tolist()
    [12, 12, 12, 12]
    """
    params = serialize_params(locals())
    if not 0 < split < 1:
        raise InputError(f"split is a quantile, between 0 and 1; got {split!r}.")
    container = Container(data, mod)
    patients = Samples(container, sample_key, mask_obs, clinical, gene_symbols)
    check_unique_patients(patients)
    features = patients.get_features(keys)
    writer = Writer(container, key_added, "survival", copy=copy, parents=list_parent_keys(features))
    times, events = _read_follow_up(patients, time, event)
    covariate_columns = [patients.get_variable(name) for name in as_names(covariates)]
    strata_columns = [parse_labels(patients.get_column(name)) for name in as_names(strata)]
    rows, curves = [], []
    for feature in features:
        values = _convert_indicator(feature.values)
        mask = find_complete_rows(values, times, events, *covariate_columns, *strata_columns)
        strata_codes = strata_columns[0].cat.codes.to_numpy()[mask] if strata_columns else None
        follow_up = FollowUp(times.to_numpy()[mask], events.to_numpy()[mask], strata_codes)
        summary = describe_feature(feature) | {"n_patients": int(mask.sum()), "n_events": int(follow_up.event.sum())}
        if mask.any():
            groups = split_groups(values[mask], split)
            if len(groups.cat.categories) > MAX_GROUPS:
                raise InputError(f"{feature.name!r} has more than {MAX_GROUPS} labels. Merge some, or pass numbers.")
            summary["logrank_statistic"], summary["logrank_pvalue"] = compute_logrank_test(follow_up, groups)
            curves.append(estimate_kaplan_meier(follow_up, groups).assign(feature=feature.name))
        try:
            estimates = estimate_hazard_ratios(follow_up, values[mask], [column[mask] for column in covariate_columns])
        except NotTestableError as reason:
            estimates = [{"note": str(reason)}]
        rows += [summary | estimate for estimate in estimates]
    if not curves:
        raise InputError(
            f"0 of {len(times):,} patients have a feature, an outcome and all covariates. Drop a covariate."
        )
    table = build_results_table(rows, [*COX_COLUMNS, "logrank_statistic", "logrank_pvalue", "n_patients", "n_events"])
    if (table["note"] != "").all():
        warn_user(f"No hazard ratio could be estimated. For {table['feature'][0]!r}, {table['note'][0]}.")
    return writer.write(Fields(uns={"table": table, "curves": pd.concat(curves, ignore_index=True)}), params)


def _convert_indicator(values: pd.Series) -> pd.Series:
    """Convert a 0/1 feature to a categorical, so that its hazard ratio is true against false and not per s.d."""
    if is_categorical(values) or set(values.dropna()) != {0, 1}:
        return values
    return values.astype("category").cat.rename_categories(["False", "True"])


def _read_follow_up(patients: Samples, time: str, event: str) -> tuple[pd.Series, pd.Series]:
    """Return the validated times and 0/1 events as float64."""
    times, events = parse_numbers(patients.get_column(time)), patients.get_column(event)
    if (times < 0).any():
        name = times.index[(times < 0).argmax()]
        raise InputError(f"{time!r} must be at least 0, but is negative for {name!r}. Leave it out with mask_obs.")
    if not (has_numbers_only(events) and parse_numbers(events).dropna().isin([0, 1]).all()):
        raise InputError(
            f"{event!r} must be 1 for an event and 0 for none, but holds {format_items(events.dropna().unique())}. "
            "Map its values to these, as in status.map({'Dead': 1, 'Alive': 0})."
        )
    events = parse_numbers(events)
    # Rows: censored, event. Columns: time present, time missing.
    counts = np.array([np.bincount(~np.isfinite(times[events == value]), minlength=2) for value in (0, 1)])
    if is_missingness_informative(counts):
        raise InputError(
            f"{time!r} is missing for {counts[0, 1]:,} of {counts[0].sum():,} censored patients and for "
            f"{counts[1, 1]:,} of {counts[1].sum():,} with an event, so dropping them would bias the result. "
            "Pass a time that covers both, as in days_to_death.fillna(days_to_last_follow_up), "
            "or leave these patients out with mask_obs."
        )
    is_complete = find_complete_rows(times, events)
    if not events[is_complete].any():
        raise InputError(
            f"None of the {is_complete.sum():,} patients with an outcome has an event, so nothing can be compared."
        )
    n_distinct = len(set(zip(times[is_complete], events[is_complete], strict=True)))
    if patients.sample_key is None and is_complete.sum() > _MAX_ROWS_PER_OUTCOME * n_distinct:
        raise InputError(
            f"These {is_complete.sum():,} rows have only {n_distinct:,} different outcomes, "
            "as cells of the same patients would. Pass the column that names patients as sample_key."
        )
    return times, events
