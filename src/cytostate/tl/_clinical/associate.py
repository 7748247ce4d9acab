"""Association tests with the sample as the unit of replication."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import pandas as pd

from cytostate._api import public_function
from cytostate._data.container import Container, Data, Mask
from cytostate._domain.clinical_values import parse_labels
from cytostate._domain.replicates import check_pseudoreplication, resolve_replicate_key
from cytostate._domain.samples import Feature, Samples
from cytostate._errors import InputError
from cytostate._methods.clinical.association import EFFECT_COLUMNS, fit_linear_effects
from cytostate._methods.clinical.design import NotTestableError, find_complete_rows, is_categorical
from cytostate._results.serialization import serialize_params
from cytostate._results.store import Fields, Writer
from cytostate._validation import as_names

from .sample_tables import build_results_table, describe_feature, list_parent_keys


@public_function
def associate(
    data: Data,
    keys: str | Sequence[str],
    columns: str | Sequence[str],
    *,
    sample_key: str | None = "auto",
    covariates: str | Sequence[str] | None = None,
    pair_key: str | None = None,
    clinical: pd.DataFrame | None = None,
    mod: str | None = None,
    mask_obs: Mask = None,
    gene_symbols: str | None = None,
    key_added: str = "associate",
    copy: bool = False,
) -> "Data | None":
    """Test for association of components, scores or cell fractions with a condition or a numeric variable.

    To avoid pseudoreplication, each feature is averaged within samples, and then fitted by least squares.
    Groups are compared by the more conservative of Student's and Welch's t-test, the latter with a reduced df,
    and with `pair_key` by the paired t-test. A number gets the test of Pearson's correlation. A gmdf program that is
    not shared is tested only where it is active, and not against the columns that decide where that is.

    Parameters
    ----------
    keys
        The features to test, as in :func:`cytostate.get.by_sample`.
    columns
        What to test against, each by itself: columns of `clinical` or `.obs`. Labels are compared with their first
        category. Placeholders such as `[Not Available]` are missing values, and numbers stored as text are numbers.
    sample_key
        The column of `.obs` that names the samples. By default each observation is one sample, as in a bulk cohort,
        and single-cell data raise an error; `None` skips that check.
    covariates
        Columns to adjust for.
    pair_key
        The column that pairs samples, such as the patient who gave one before and one after treatment.
    clinical
        A table with a row per sample, as in :func:`cytostate.get.by_sample`.

    Returns
    -------
    `None`, or the copy. It sets `.uns[key_added]["table"]`, with a row per feature, column and level: the `effect`
    (`level` minus `reference`, or the slope) with `ci_low` and `ci_high`, the partial `correlation`, `statistic`,
    `df`, `pvalue`, `fdr`, the `n_samples` used (`n_level` of them in the level), and a `note` where no test could be
    made.

    Examples
    --------
    >>> import cytostate as cs
    >>> cells = cs.datasets.tumours()
    >>> cs.tl.titan(cells, 4)
    >>> cs.tl.associate(cells, "titan", "group", sample_key="tumour")
    >>> cells.uns["associate"]["table"]["n_samples"].tolist()
    [12, 12, 12, 12]
    """
    params = serialize_params(locals())
    container = Container(data, mod)
    samples = Samples(container, resolve_replicate_key(container, sample_key), mask_obs, clinical, gene_symbols)
    features = [part for feature in samples.get_features(keys) for part in _encode_feature(feature)]
    writer = Writer(container, key_added, "associate", copy=copy, parents=list_parent_keys(features))
    covariate_columns = [samples.get_variable(name) for name in as_names(covariates)]
    pairs = None if pair_key is None else parse_labels(samples.get_column(pair_key))
    tested = {name: samples.get_variable(name) for name in as_names(columns)}
    for name, column in tested.items():
        check_pseudoreplication(samples, name, column)
    rows = [
        describe_feature(feature) | {"column": name} | row
        for name, column in tested.items()
        for feature in features
        if name not in feature.contexts
        for row in _test_feature(feature.values, column, covariate_columns, pairs)
    ]
    if not rows:
        raise InputError("Nothing to test: name a column, other than the one that defines these context programs.")
    if all("note" in row for row in rows):
        first = rows[0]
        raise InputError(
            f"No test can be made. For {first['column']!r}, with {first['n_samples']} usable samples, {first['note']}. "
            "Check sample_key, covariates and pair_key, and the missing values in these columns."
        )
    return writer.write(
        Fields(uns={"table": build_results_table(rows, ["column", *EFFECT_COLUMNS, "n_samples"])}), params
    )


def _encode_feature(feature: Feature) -> list[Feature]:
    """Expand a categorical feature to one indicator per level; return a numeric feature unchanged."""
    values = feature.values
    if not is_categorical(values):
        return [feature]
    return [
        Feature(f"{feature.name}={level}", (values == level).astype(float).where(values.notna()), feature.key)
        for level in values.cat.categories
    ]


def _test_feature(
    values: pd.Series, column: pd.Series, covariates: list[pd.Series], pairs: pd.Series | None
) -> list[dict[str, Any]]:
    if pairs is not None:
        covariates = [*covariates, pairs]
    mask = find_complete_rows(values, column, *covariates)
    if pairs is not None:
        mask[mask] = pairs[mask].duplicated(keep=False)  # an unpaired sample carries no information
    try:
        rows = fit_linear_effects(values[mask], column[mask], [covariate[mask] for covariate in covariates])
    except NotTestableError as reason:
        rows = [{"note": str(reason)}]
    return [row | {"n_samples": np.count_nonzero(mask)} for row in rows]
