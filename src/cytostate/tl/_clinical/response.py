"""Prediction of response to treatment."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np
import pandas as pd

from cytostate._api import public_function
from cytostate._data.container import Container, Data, Mask
from cytostate._domain.clinical_values import encode_classes, parse_numbers
from cytostate._domain.replicates import check_unique_patients, resolve_replicate_key
from cytostate._domain.samples import Feature, Samples
from cytostate._errors import InputError, InputTypeError
from cytostate._messages import format_items
from cytostate._methods.clinical import response as models
from cytostate._methods.clinical.design import find_complete_rows, is_categorical
from cytostate._numerics.blocks import Array
from cytostate._results.serialization import serialize_params
from cytostate._results.store import Fields, Writer
from cytostate._validation import check_count

from .sample_tables import list_parent_keys


@dataclass(frozen=True)
class _Cohort:
    """The patients who have every feature. The Series are indexed by patient."""

    features: list[Feature]
    values: Array  # (n_patients, n_features)
    labels: pd.Series  # the unparsed outcome; all missing if the cohort lacks the column
    target: pd.Series | None  # the column `fit_to`


@public_function
def response(
    data: Data,
    keys: str | Sequence[str],
    outcome: str,
    *,
    positive: Any = None,
    negative: Any = None,
    fit_to: str | None = None,
    reference: "Data | None" = None,
    cv: int | Literal["loo"] = 5,
    sample_key: str | None = "auto",
    clinical: pd.DataFrame | None = None,
    mod: str | None = None,
    reference_mod: str | None = None,
    mask_obs: Mask = None,
    reference_mask_obs: Mask = None,
    gene_symbols: str | None = None,
    reference_gene_symbols: str | None = None,
    key_added: str = "response",
    copy: bool = False,
    rng: int | np.random.Generator | None = 0,
) -> "Data | None":
    """Predict treatment response or another binary outcome of patients, and evaluate it by the ROC curve.

    The model is fitted on `reference` and scored on `data`, or else cross-validated by patient. It is a logistic
    regression with a ridge penalty on standardised features. A higher score always predicts `positive`, so a model
    with the wrong sign gets an AUC below 0.5.

    Parameters
    ----------
    keys
        The features, which are used together, as in :func:`cytostate.get.by_sample`. gmdf programs that are not
        shared are left out, since they are confounded with the context.
    outcome
        The column, of `clinical` or `.obs`, with each patient's class. Placeholders such as `[Not Available]` are
        missing values. With a `reference`, `data` may lack the column; with `fit_to`, so may the reference.
    positive
        The value or values of `outcome` to predict, such as ``["SD", "PD"]``. Not needed for true/false or 1/0.
    negative
        The value or values of the other class; patients with any other value are left out. Not needed if only one
        other value occurs, or if all values are RECIST categories.
    fit_to
        A numeric column to fit by least squares in place of the classes, as the XDec-SM paper does with the log fold
        change of tumour volume. Higher values must mean `positive`.
    reference
        The cohort to fit on. It may be `data` itself, with `reference_mask_obs` for other patients.
    cv
        Without a reference: the number of folds (repeated ten times), or `"loo"` to leave one patient out at a time,
        which biases the AUC of a weak model downwards.
    sample_key
        The column of `.obs` that names the patients, whose rows are averaged. By default each row is a patient,
        and single-cell data raise an error; `None` skips that check.
    clinical
        A table with a row per patient of either cohort, as in :func:`cytostate.get.by_sample`.
    reference_mod, reference_mask_obs, reference_gene_symbols
        As `mod`, `mask_obs` and `gene_symbols`, for `reference`.

    Returns
    -------
    `None`, or the copy. It sets in `.uns[key_added]`:

    `table`
        One row: `auc`, its 95% interval `ci_low` and `ci_high`, `n_patients`, `n_positive`, `n_train`,
        the kind of `validation`, and `auc_train` and with `fit_to` `r2_train`, which are in-sample and so optimistic.
    `scores`
        Each patient's `score` and class (`positive`). Under folds, the score is a quantile, from 0 to 1.
    `roc`
        `false_positive_rate` and `true_positive_rate`.
    `coefficients`
        The model of all training patients: `feature` and `coefficient`, the intercept first.

    Examples
    --------
    >>> import cytostate as cs
    >>> cells = cs.datasets.tumours()
    >>> cs.tl.titan(cells, 4)
    >>> cs.tl.response(cells, "titan", "group", positive="B", sample_key="tumour", cv=3)
    >>> cells.uns["response"]["table"][["n_patients", "n_positive"]].to_numpy().tolist()
    [[12, 6]]
    """
    params = serialize_params(locals())
    container, generator = Container(data, mod), np.random.default_rng(rng)
    source = container if reference is None else Container(reference, reference_mod)
    symbols = reference_gene_symbols or (gene_symbols if source.adata is container.adata else None)
    patients = Samples(container, resolve_replicate_key(container, sample_key), mask_obs, clinical, gene_symbols)
    if reference is None:
        train = test = _read_cohort(patients, keys, outcome, fit_to, requires_outcome=True)
    else:
        cohort = Samples(source, resolve_replicate_key(source, sample_key), reference_mask_obs, clinical, symbols)
        train = _read_cohort(cohort, keys, outcome, fit_to, requires_outcome=fit_to is None)
        test = _read_cohort(patients, keys, outcome, None, requires_outcome=False)
        _check_comparable(train, test, source, container)
    writer = Writer(container, key_added, "response", copy=copy, parents=list_parent_keys(test.features))

    # Both cohorts are encoded together, so that a label has one meaning.
    labels = pd.Series(
        [*train.labels, *test.labels] if reference is not None else train.labels, name=outcome, dtype=object
    )
    all_classes = encode_classes(labels, positive, negative).to_numpy()
    classes, test_classes = all_classes[: len(train.labels)], all_classes[len(labels) - len(test.labels) :]
    target = classes if train.target is None else train.target.to_numpy()
    # Cross-validation needs each patient's class; a least-squares fit on a reference does not.
    needs_classes = reference is None or fit_to is None
    mask = np.isfinite(target) & (np.isfinite(classes) | (not needs_classes))
    values, classes, target = train.values[mask], classes[mask], target[mask] == 1 if fit_to is None else target[mask]
    minority_size = min(int(np.sum(classes == value)) for value in (0, 1))
    if needs_classes and minority_size < 2:
        raise InputError(
            f"Of {len(classes):,} patients with all features and an outcome, {int(classes.sum()):,} are positive. "
            "Each class needs at least 2: check positive, negative and the missing values."
        )
    if len(np.unique(target)) < 2:
        raise InputError(f"fit_to={fit_to!r} does not vary among the {len(target):,} patients with all features.")

    coefficients = models.fit_coefficients(values, target)
    if reference is not None:
        validation, scores = "reference", models.predict_scores(coefficients, test.values)
    elif cv == "loo":
        validation, scores = "leave one out", models.predict_leave_one_out(values, target)
    else:
        n_folds = min(check_count("cv", cv, minimum=2), minority_size)
        validation = f"{n_folds} folds"
        scores = models.predict_cross_validated(values, target, classes == 1, n_folds, generator)
    scored = mask if reference is None else slice(None)
    outcomes = pd.DataFrame({"score": scores, "positive": test_classes[scored]}, test.labels.index[scored])
    entry = _evaluate_scores(outcomes, cross_validated=reference is None)
    training_scores = models.predict_scores(coefficients, values)
    training = _evaluate_scores(pd.DataFrame({"score": training_scores, "positive": classes}), cross_validated=False)
    entry["table"] = entry["table"].assign(
        n_train=len(target), auc_train=training["table"]["auc"], validation=validation
    )
    if fit_to is not None:
        entry["table"]["r2_train"] = 1 - np.var(target - training_scores) / np.var(target)
    names = ["intercept", *(feature.name for feature in train.features)]
    entry["coefficients"] = pd.DataFrame({"feature": names, "coefficient": coefficients})
    return writer.write(Fields(uns=entry), params)


def _read_cohort(
    patients: Samples, keys: str | Sequence[str], outcome: str, fit_to: str | None, *, requires_outcome: bool
) -> _Cohort:
    check_unique_patients(patients)
    features = [feature for feature in patients.get_features(keys) if not feature.contexts]
    if names := [feature.name for feature in features if is_categorical(feature.values)]:
        raise InputTypeError(
            f"Features must be numbers, but {format_items(names)} holds labels. Name one as 'column=label'."
        )
    if not features or {outcome, fit_to} & {feature.name for feature in features}:
        raise InputError("keys must name features other than the outcome and gmdf context programs.")
    mask = find_complete_rows(*(feature.values for feature in features))
    has_outcome = requires_outcome or patients.has_column(outcome)
    labels = patients.get_column(outcome) if has_outcome else pd.Series(np.nan, index=patients.names)
    target = None if fit_to is None else parse_numbers(patients.get_column(fit_to))[mask]
    values = np.column_stack([feature.values.to_numpy() for feature in features])
    return _Cohort(features, values[mask], labels[mask].rename_axis(None), target)


def _check_comparable(train: _Cohort, test: _Cohort, source: Container, target: Container) -> None:
    """Raise `InputError` unless the features have the same definition in both cohorts, and no patient is in both."""
    keys = list_parent_keys(test.features)
    is_other_fit = any(_get_feature_definition(source, key) != _get_feature_definition(target, key) for key in keys)
    if is_other_fit or [feature.name for feature in train.features] != [feature.name for feature in test.features]:
        raise InputError(
            "The two cohorts do not have the same features: components of separate fits mean different things. "
            "Give data the weights of the reference's model with cs.tl.project."
        )
    # Separate cohorts may reuse patient names, so overlap is checked only within one object.
    if source.adata is target.adata and len(shared_names := train.labels.index.intersection(test.labels.index)):
        raise InputError(
            f"{len(shared_names):,} patients are in both cohorts. Separate them with mask_obs and reference_mask_obs."
        )


def _get_feature_definition(container: Container, key: str) -> object:
    """Return the hash of a result's model; for signature scores the signatures, as an offset does not change a ROC."""
    entry = container.adata.uns.get(key, {})
    return entry.get("params", {}).get("signatures", entry.get("fit_id"))


def _evaluate_scores(scores: pd.DataFrame, *, cross_validated: bool) -> dict[str, Any]:
    labelled = scores.dropna()
    classes = labelled["positive"].to_numpy() == 1
    curve = pd.DataFrame({"false_positive_rate": [], "true_positive_rate": []})
    area = dict.fromkeys(["auc", "ci_low", "ci_high"], np.nan)
    if 0 < classes.sum() < len(classes):
        curve, area = models.compute_roc(labelled["score"].to_numpy(), classes, cross_validated=cross_validated)
    table = pd.DataFrame([area | {"n_patients": len(labelled), "n_positive": int(classes.sum())}])
    return {"table": table, "scores": scores, "roc": curve}
