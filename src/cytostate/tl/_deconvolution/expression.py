"""XDec-SM Stage 2: the expression of each cell type within bulk samples."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import pandas as pd

from cytostate._api import public_function
from cytostate._data.container import Container, Data, Mask
from cytostate._data.gene_names import find_genes
from cytostate._data.matrix import InputScale, Matrix, get_lossless_dtype, read_matrix
from cytostate._errors import InputError
from cytostate._messages import format_items, warn_user
from cytostate._methods.deconvolution.expression import (
    compute_regression_sums,
    estimate_expression,
    estimate_profiles,
    find_present_components,
    has_full_rank,
    split_expression,
)
from cytostate._methods.deconvolution.factorize import normalize_rows
from cytostate._numerics.blocks import Array, as_dense
from cytostate._results.keys import get_weight_column_key
from cytostate._results.serialization import serialize_params
from cytostate._results.store import Fields, Writer
from cytostate._validation import as_names, check_memory

from .inputs import WORKING_COPIES, mask_missing_genes
from .proportions import Proportions, combine_components, read_proportions


@public_function
def xdec_expression(
    data: Data,
    key: str = "xdec",
    *,
    groupby: str | Sequence[str] | None = None,
    combine: Mapping[str, Sequence[str]] | None = None,
    per_sample: bool = False,
    proportions: Proportions = None,
    normalize: bool | None = None,
    mod: str | None = None,
    layer: str | None = None,
    use_raw: bool = False,
    input_scale: InputScale = "auto",
    mask_obs: Mask = None,
    mask_var: Mask = None,
    gene_symbols: str | None = None,
    key_added: str | None = None,
    copy: bool = False,
    n_jobs: int | None = None,
) -> "Data | None":
    """Estimate cell-type-specific gene expression, with standard errors (XDec-SM Stage 2; Murillo et al. 2023).

    Every gene is regressed on the proportions by non-negative least squares. The values are read on a linear scale,
    and genes that are NaN in any sample are left out.

    Parameters
    ----------
    key
        The result that holds the proportions. With `proportions` it only names the new result.
    groupby
        Columns of `.obs` whose groups of samples are fitted separately. Samples without a label are left out.
    combine
        Components to sum first, as in ``{"immune": ["T", "macrophage"]}``. Those not listed stay as they are.
    per_sample
        Also estimate each component's expression in each sample, by dividing the sample's value of a gene among the
        components. This corrects the level of expression, but ranks samples little better than the bulk value does, so
        it is no evidence that a difference belongs to one component. One sample is enough.
    proportions
        Proportions from elsewhere: a DataFrame of samples x cell types, matched by sample name, or the names of
        columns of `.obs`. Samples that lack them are left out.
    normalize
        Scale each sample to a million first, over the genes of `mask_var`. By default, as the fit under `key` did,
        and always for `proportions` from elsewhere.
    gene_symbols
        The column of `.var` whose names go into the table, in place of `.var_names`.
    key_added
        The name under which to store the result. By default, `"<key>_expression"`.

    Returns
    -------
    `None`, or the changed copy. With the default key it writes:

    - `.uns["xdec_expression"]["table"]`: a row for each `group`, `component` and `gene`, with the `mean` expression
      and its standard error `se`. Without `groupby` the one group is `"all"`.
    - `.uns["xdec_expression"]["groups"]`: a row for each `group` and `component`, with `n_samples`, the
      `mean_proportion`, and whether it was `estimated`. A component that is absent from a group, or a group that is
      too small, has no rows in the table.
    - With `per_sample`, `.layers["xdec_expression_<component>"]`: the expression that a pure sample of the component
      would have, in the unit of the table. `.uns["xdec_expression"]["layers"]` lists each `component` and its `layer`.

    Examples
    --------
    >>> import cytostate as cs
    >>> bulk, cells = cs.datasets.bulk_mixtures()
    >>> cs.tl.xdec(bulk, reference=cells, reference_key="cell_type")
    >>> cs.tl.xdec_expression(bulk, "xdec", combine={"immune": ["Type_3", "Type_4"]})
    >>> bulk.uns["xdec_expression"]["groups"]["component"].tolist()
    ['immune', 'Type_1', 'Type_2']
    """
    params = serialize_params(locals())
    container = Container(data, mod)
    key_added = f"{key}_expression" if key_added is None else key_added
    writer = Writer(container, key_added, "xdec_expression", copy=copy, parents=key if proportions is None else ())
    if per_sample and use_raw:
        raise InputError("per_sample=True writes layers, which cannot hold the genes of .raw. Pass .raw.to_adata().")
    model = container.adata.uns[key]["model"] if proportions is None and key in container.adata.uns else {}
    fractions = read_proportions(container, key, proportions)
    normalize = bool(model.get("normalized", True)) if normalize is None else normalize
    rna_fractions = fractions * model.get("cell_sizes", 1.0)
    rna_fractions = rna_fractions.mul(fractions.sum(axis=1) / rna_fractions.sum(axis=1).clip(lower=1e-300), axis=0)
    weights = combine_components(rna_fractions if normalize else fractions, combine)
    mask = container.get_obs_mask(mask_obs) & weights.notna().all(axis=1).to_numpy()
    groups = container.get_groups(groupby, container.get_obs_mask(mask), missing=True)
    design, names = np.ascontiguousarray(weights.to_numpy()[mask]), weights.columns
    members = groups.get_member_indices()[: len(groups)]
    designs = [design[rows] for rows in members]
    estimated = _find_estimable(designs, groups.labels, names, grouped=bool(as_names(groupby)), required=not per_sample)
    matrix = read_matrix(
        container,
        "linear",
        layer=layer,
        use_raw=use_raw,
        input_scale=input_scale,
        mask_obs=mask,
        mask_var=mask_missing_genes(container, layer, use_raw, mask, mask_var, n_jobs),
        gene_symbols=gene_symbols,
        layout="dense",
        dtype=get_lossless_dtype(container, layer, use_raw),
        n_jobs=n_jobs,
    )
    check_memory(64 * estimated.size * len(matrix.genes), "The table", "Use fewer groups, or mask_var.")
    products, squares = matrix.rows.map_sum(
        compute_regression_sums, len(groups), normalize, by_row=[design, groups.codes]
    )
    tasks = [
        (design[np.ix_(rows, present)], products[group, present], squares[group])
        for group, (rows, present) in enumerate(zip(members, estimated, strict=True))
        if present.any()
    ]
    fits = list(matrix.threads.run(estimate_expression, tasks))

    summary = pd.DataFrame(
        {
            "group": _to_categorical(groups.labels).repeat(len(names)),
            "component": _to_categorical(names).take(np.tile(np.arange(len(names)), len(groups))),
            "n_samples": groups.sizes.repeat(len(names)),
            "mean_proportion": np.concatenate([design[rows].mean(axis=0) for rows in members]),
            "estimated": estimated.ravel(),
        }
    )
    table = _build_long_table(summary[summary["estimated"]], matrix.genes, fits)
    fields = Fields(uns={"table": table, "groups": summary, "input": matrix.origin, "normalized": normalize})
    if per_sample:
        membership = combine_components(pd.DataFrame(np.eye(fractions.shape[1]), columns=fractions.columns), combine)
        layers = _estimate_per_sample(container, matrix, rna_fractions.to_numpy()[mask], model, membership, normalize)
        layer_names = [get_weight_column_key(key_added, name) for name in names]
        if len(set(layer_names)) < len(names):
            raise InputError(f"The layers {format_items(layer_names)} would share a name. Rename the components.")
        fields.layers = dict(zip(layer_names, layers, strict=True))
        fields.uns["layers"] = pd.DataFrame({"component": list(names), "layer": layer_names})
    return writer.write(fields, params)


def _estimate_per_sample(
    container: Container,
    matrix: Matrix,
    fractions: Array,
    model: Mapping[str, Any],
    membership: pd.DataFrame,
    normalize: bool,
) -> list[Array]:
    """Return a float32 layer for each column of `membership` (k, n_groups); entries that were not read are NaN."""
    size = (4 * membership.shape[1] + 8 * WORKING_COPIES) * container.adata.n_obs * container.adata.n_vars
    check_memory(size, "per_sample=True", "Sum components with combine=, or pass fewer samples or genes.")
    values = matrix.rows.map_concat(as_dense).astype(np.float64)
    values = 1e6 * normalize_rows(values) if normalize else values
    # Only linear loadings say how a gene's RNA is divided among the components.
    relative = np.ones((fractions.shape[1], values.shape[1]))
    fitted_model = model.get("source", model)
    if "regression" in fitted_model or fitted_model.get("gene_weights") is not None:
        indices = find_genes(matrix.genes, np.asarray(model["genes"], dtype=object))
        relative[:, indices >= 0] = np.asarray(model["loadings"]).T[:, indices[indices >= 0]] + 1e-6
    prior = relative * values.mean(axis=0) / (fractions.mean(axis=0) @ relative)
    profiles = estimate_profiles(fractions, fractions.T @ values, prior)
    layers = []
    for expression in split_expression(values, fractions, profiles, membership.to_numpy()):
        layers.append(np.full(container.adata.shape, np.nan, dtype=np.float32))
        layers[-1][np.ix_(matrix.obs_mask, matrix.var_mask)] = expression
    return layers


def _find_estimable(
    designs: list[Array], labels: list[str], names: pd.Index, *, grouped: bool, required: bool
) -> Array:
    """Return the mask (n_groups, k) of estimable components, and warn about the others."""
    estimated = np.zeros((len(designs), len(names)), dtype=bool)
    problems = []
    for row, design, label in zip(estimated, designs, labels, strict=False):
        present, location = find_present_components(design), f"group {label!r}" if grouped else "the data"
        if len(design) <= present.sum():
            problems.append(f"{len(design)} samples in {location} are too few for {present.sum()} components")
        elif present.any() and not has_full_rank(design[:, present]):
            problems.append(f"the proportions in {location} do not vary independently")
        else:
            row[:] = present
            if not present.all():
                problems.append(f"{format_items(names[~present])} are absent from {location}")
    message = f"{'; '.join(problems[:5]) or 'no sample has a label'}{'; ...' if problems[5:] else ''}"
    if required and not estimated.any():
        raise InputError(f"Expression cannot be estimated: {message}. Sum components with combine=, or add samples.")
    if problems and estimated.any():
        warn_user(f"Some expression was not estimated: {message}. Sum components with combine=, or merge groups.")
    return estimated


def _to_categorical(names: Sequence[str] | Array) -> pd.Categorical:
    """Convert `names` to a categorical whose categories are in order of appearance."""
    codes, categories = pd.factorize(np.asarray(names, dtype=object))
    return pd.Categorical.from_codes(codes, categories)


def _build_long_table(fitted: pd.DataFrame, genes: Array, fits: list[tuple[Array, Array]]) -> pd.DataFrame:
    columns = {name: fitted[name].array.repeat(len(genes)) for name in ("group", "component")}
    columns["gene"] = _to_categorical(genes).take(np.tile(np.arange(len(genes)), len(fitted)))
    for index, name in enumerate(["mean", "se"]):
        columns[name] = np.concatenate([np.empty(0), *(fit[index].T.ravel() for fit in fits)])
    return pd.DataFrame(columns, copy=False)
