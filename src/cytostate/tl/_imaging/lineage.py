"""Assign cell types from rules on normalized markers."""

from collections.abc import Mapping, Sequence
from dataclasses import replace

import numpy as np
import pandas as pd

from cytostate._api import public_function
from cytostate._data.container import Container, Data, Mask
from cytostate._domain.coordinates import resolve_sample_key
from cytostate._domain.marker_matrix import (
    compute_unimodal_fractions,
    format_unimodal_hint,
    get_marker_parents,
    read_markers,
)
from cytostate._domain.marker_names import find_marker, list_implied_markers, make_marker_error
from cytostate._errors import InputError
from cytostate._messages import format_items, logger, warn_user
from cytostate._methods.imaging.calls import Rule, call_lineage
from cytostate._methods.imaging.lineage_inference import infer_lineage
from cytostate._numerics.blocks import Array
from cytostate._results.keys import get_weights_key
from cytostate._results.serialization import deserialize_param, serialize_params
from cytostate._results.store import EXCLUDED, Fields, Writer, expand_labels, expand_to_all_obs
from cytostate._validation import as_names

from .label_counts import count_labels

OTHER, UNCLASSIFIABLE = "other", "unclassifiable"
_MAX_PANEL_SIZE = 500  # with more features, only the markers of the rules are used for inference
_EPITHELIAL = ["E-cadherin", "pan-cytokeratin"]
_IMMUNE = ["CD45", "CD3D", "CD4", "CD68", "CD163", "CD8a"]
_DEFAULT_RULES = {
    "epithelial": _EPITHELIAL,
    "immune": _IMMUNE,
    "stromal": [" & ~".join(["aSMA", *_EPITHELIAL]), " & ~".join(["vimentin", *_IMMUNE])],
}


@public_function
def lineage(
    data: Data,
    rules: Mapping[str, str | Sequence[str]] | None = None,
    *,
    margin: float = 0.1,
    infer: bool | None = None,
    sample_key: str | None = None,
    mod: str | None = None,
    layer: str | None = None,
    mask_obs: Mask = None,
    key_added: str = "lineage",
    copy: bool = False,
    n_jobs: int | None = None,
) -> "Data | None":
    """Assign cell types by marker rules: epithelial, immune or stromal, or your own (Gaglia et al. 2022).

    Expects normalised markers, where a value above 0 is positive: the layer that `pp.normalize_markers` wrote, else
    `.X`. Takes backed and Dask input. A matching rule scores its lowest positive marker, and a class its best rule. A
    more specific rule overrides a general one: ``CD3 & CD8`` overrides ``CD3``, which overrides ``CD45``. Unimodal
    markers give a warning, or an error if most cells then have no class.

    Parameters
    ----------
    rules
        For each class, rules of which one must match. A rule joins markers with ``&``, and ``~`` asks for a negative
        one: ``{"tumour": ["SOX10", "S100 & ~CD45"], "T cell": "CD3"}``. The default uses those of these markers that
        the panel has. Epithelial: E-cadherin or pan-cytokeratin. Immune: CD45, CD3D, CD4, CD68, CD163 or CD8a.
        Stromal: aSMA without an epithelial marker, or vimentin without an immune one.
    margin
        A cell is "unclassifiable" if its second class scores within this fraction of its first.
    infer
        Whether to classify the cells that match no class or several by a linear discriminant on all markers, trained
        on the other cells. Cells that are clearly negative for every class stay "other". By default, only with the
        default `rules`.
    sample_key
        The column of `.obs` by which to count the labels. By default the conventional sample column.

    Returns
    -------
    `.obs[key_added]`
        The class, "other" if none applies, "unclassifiable", or "excluded" if the cell is masked or lacks a marker.
    `.obs[key_added + "_inferred"]`
        With `infer`: whether the discriminant changed the label that the rules gave.
    `.obsm["X_" + key_added]`
        The score of each class in `.uns[key_added]["classes"]`; 0 where no rule matches or a more specific one does.
    `.uns[key_added]`
        The `markers` used, and a `table` with each sample's `n_cells` and `fraction` of each label.

    Examples
    --------
    >>> import cytostate as cs
    >>> adata = cs.datasets.tissue(1000)
    >>> cs.pp.normalize_markers(adata)
    >>> cs.tl.lineage(adata)
    >>> list(adata.obs["lineage"].cat.categories)
    ['epithelial', 'immune', 'stromal', 'other', 'unclassifiable']
    """
    params = serialize_params(locals())
    if not 0 <= margin < 1:
        raise InputError(f"margin must be at least 0 and below 1; got {margin!r}.")
    container = Container(data, mod)
    outputs = [f"obs/{key_added}", f"obsm/{get_weights_key(key_added)}"]
    writer = Writer(
        container, key_added, "lineage", copy=copy, output_fields=outputs, parents=get_marker_parents(container, layer)
    )
    infer = rules is None if infer is None else infer
    classes, compiled, indices = _compile_rules(deserialize_param(rules), container.get_gene_names())
    n_rule_markers = len(indices)
    if infer and container.adata.n_vars <= _MAX_PANEL_SIZE:
        indices += [j for j in range(container.adata.n_vars) if j not in indices]
    matrix = read_markers(container, indices, layer=layer, mask_obs=mask_obs, n_jobs=n_jobs)
    markers = matrix.genes[:n_rule_markers]
    samples = container.get_groups(resolve_sample_key(container, sample_key), matrix.obs_mask)
    logger.info("Calling lineages from %s.", format_items(markers, 30))
    codes, scores = matrix.rows.map_concat(call_lineage, compiled, len(classes), margin)
    other_fraction = np.sum(codes == len(classes)) / max(int(np.sum(codes >= 0)), 1)
    _check_unimodal_markers(markers, compute_unimodal_fractions(container, matrix)[:n_rule_markers], other_fraction)
    obs = {}
    if infer:
        rule_codes, is_exhaustive = codes, rules is None and len(classes) == len(_DEFAULT_RULES)
        codes = infer_lineage(matrix.rows, codes, scores, compiled, is_exhaustive=is_exhaustive)
        obs[f"{key_added}_inferred"] = expand_to_all_obs(codes != rule_codes, matrix.obs_mask, 0).astype(bool)
    labels = [*classes, OTHER, UNCLASSIFIABLE]
    counts = count_labels(codes, len(labels), samples, markers)
    table = pd.DataFrame(
        {
            **{name: column.array.repeat(len(labels)) for name, column in samples.table.items()},
            "label": labels * len(samples),
            "n_cells": counts.ravel(),
            "fraction": (counts / np.maximum(counts.sum(axis=1, keepdims=True), 1)).ravel(),
        }
    )
    fields = Fields(
        uns={"classes": classes, "markers": markers, "table": table, "input": matrix.origin},
        obs={key_added: expand_labels(codes, labels, matrix.obs_mask)} | obs,
        obsm={get_weights_key(key_added): expand_to_all_obs(scores, matrix.obs_mask)},
    )
    return writer.write(fields, params)


def _check_unimodal_markers(markers: Array, unimodal_fractions: Array, other_fraction: float) -> None:
    """Warn about unimodal markers; raise if most cells have one and match no rule."""
    if not unimodal_fractions.any():
        return
    unimodal_markers = markers[unimodal_fractions > 0]
    cause = f"{format_items(unimodal_markers, 20)} formed one population, which was taken as negative"
    if other_fraction > 0.5 and unimodal_fractions.max() > 0.5:
        raise InputError(
            f"{other_fraction:.0%} of the cells get no class, and {cause}. {format_unimodal_hint(unimodal_markers[0])}"
        )
    warn_user(f"Labels may be wrong where {cause}. {format_unimodal_hint(unimodal_markers[0])}")


def _compile_rules(
    rules: Mapping[str, str | Sequence[str]] | None, names: Array
) -> tuple[list[str], list[Rule], list[int]]:
    """Return the classes, their rules on the columns that are read, and the indices of those columns in `names`."""
    if rules is not None and not (isinstance(rules, Mapping) and rules and all(map(as_names, rules.values()))):
        raise InputError("rules must give each class a rule or several, as in {'tumour': ['SOX10', 'S100 & ~CD45']}.")
    columns: dict[int, int] = {}
    classes: dict[str, int] = {}
    compiled, conditions = [], []
    for label, class_rules in (rules or _DEFAULT_RULES).items():
        if label in (OTHER, UNCLASSIFIABLE, EXCLUDED):
            raise InputError(f"The label {label!r} is reserved for cells without a class. Rename the class.")
        for rule in as_names(class_rules):
            positive, negative = _parse_rule(rule, names, strict=rules is not None)
            if positive:
                implied = {name for j in positive for name in list_implied_markers(names[j])}
                conditions.append(implied | {f"~{j}" for j in negative})
                positive, negative = ([columns.setdefault(j, len(columns)) for j in js] for js in (positive, negative))
                compiled.append(Rule(classes.setdefault(str(label), len(classes)), positive, negative))
    compiled = [
        replace(
            rule,
            refinements=[i for i, other in enumerate(conditions) if other > general and compiled[i].code != rule.code],
        )
        for rule, general in zip(compiled, conditions, strict=True)
    ]
    if not classes:
        raise make_marker_error([*_EPITHELIAL, *_IMMUNE, "aSMA", "vimentin"], names, "Pass your own rules.")
    if absent := [label for label in _DEFAULT_RULES if rules is None and label not in classes]:
        warn_user(
            f"The panel has no marker for {format_items(absent)}, so such cells cannot be called. Pass your own rules."
        )
    return list(classes), compiled, list(columns)


def _parse_rule(rule: str, names: Array, *, strict: bool) -> tuple[list[int], list[int]]:
    """Return the column indices of the positive and negative markers of `rule`. Absent ones raise if `strict`."""
    positive: list[int] = []
    negative: list[int] = []
    for term in [rule] if rule in names else map(str.strip, rule.split("&")):
        marker = term.removeprefix("~").strip()
        if marker not in names and (marker.endswith("-") or marker.startswith(("-", "!"))):
            raise InputError(f"In the rule {rule!r}, write a negative marker as '~{marker.strip('-!')}'.")
        if (index := find_marker(marker, names)) >= 0:
            (negative if term.startswith("~") else positive).append(index)
        elif strict:
            raise make_marker_error([marker], names, "Join markers with '&', and list alternatives as separate rules.")
    if strict and not positive:
        raise InputError(f"The rule {rule!r} needs a positive marker, which gives its score.")
    return positive, negative
