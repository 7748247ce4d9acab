"""Stability of components under subsampling of the observations."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import pandas as pd

from cytostate._api import public_function
from cytostate._data.container import Container, Data
from cytostate._data.gene_names import find_genes
from cytostate._errors import InputError
from cytostate._messages import format_items, track_progress
from cytostate._numerics.blocks import Array
from cytostate._numerics.matching import correlate_columns, match_columns
from cytostate._results.components import Components, get_program_scope, read_components
from cytostate._results.serialization import deserialize_param, serialize_params
from cytostate._results.store import Fields, Writer, read_result
from cytostate._validation import check_count

from .registry import get_component_method

_TRIAL_KEY = "_stability_trial"


@public_function
def stability(
    data: Data,
    key: str,
    *,
    n_runs: int = 10,
    fraction: float = 0.8,
    min_correlation: float = 0.8,
    mod: str | None = None,
    key_added: str | None = None,
    copy: bool = False,
    rng: int | np.random.Generator | None = 0,
    n_jobs: int | None = None,
    **arguments: Any,
) -> "Data | None":
    """Assess the stability of each component by refitting on random subsamples of the observations.

    Each run repeats the stored call with another seed. Its components are matched one to one with the stored ones
    by the correlation of their weights, which for a gmdf program is taken where it is active. An embedding or a
    smoothing that the fit read is not computed again, so its own uncertainty is left out.

    Parameters
    ----------
    n_runs
        The number of fits.
    fraction
        The fraction of the observations that each fit draws, without replacement.
    min_correlation
        A component is recovered in a run if its weights correlate this well with its match.
    arguments
        Arguments of the original call that are not stored with a result, such as the `reference` of xdec.

    Returns
    -------
    `None`, or the copy. It sets in `.uns["<key>_stability"]`:

    `table`
        A row per component: the mean `weights_correlation` and `genes_correlation` (of the gene scores) with its
        match, and the fraction of runs in which it was `recovered`.
    `runs`
        The two correlations for each component and run.

    Examples
    --------
    >>> import cytostate as cs
    >>> cells = cs.datasets.pbmc()
    >>> cs.tl.titan(cells, 4)
    >>> cs.tl.stability(cells, "titan", n_runs=3)
    >>> bool(cells.uns["titan_stability"]["table"]["weights_correlation"].max() > 0.95)
    True
    """
    params = serialize_params(locals())
    container = Container(data, mod)
    result, entry = read_components(container, key), read_result(container, key)
    tool = get_component_method(entry["function"]).fit
    if tool is None:
        raise InputError(
            f"{key!r} comes from {entry['function']}, which fits nothing. Run stability on the fit itself."
        )
    if not 0 < fraction <= 1:
        raise InputError(f"fraction must be above 0 and at most 1; got {fraction!r}.")
    writer = Writer(container, key_added or f"{key}_stability", "stability", copy=copy, parents=key)
    settings = _restore_arguments(container, entry, result, arguments) | {"key_added": _TRIAL_KEY, "n_jobs": n_jobs}
    trial, fitted_indices = Container(container.make_shallow_copy()), np.flatnonzero(result.mask)
    scopes = np.column_stack([get_program_scope(container, key, i)[0] for i in range(len(result.names))])
    runs = []
    for run, run_rng in enumerate(
        track_progress(np.random.default_rng(rng).spawn(check_count("n_runs", n_runs)), "stability")
    ):
        mask = np.zeros_like(result.mask)
        mask[run_rng.choice(fitted_indices, max(round(fraction * len(fitted_indices)), 1), replace=False)] = True
        tool(trial.adata, **settings | {"mask_obs": mask, "rng": run_rng})
        runs.append(_compare_with_refit(result, read_components(trial, _TRIAL_KEY), scopes).assign(run=run))
    all_runs = pd.concat(runs, ignore_index=True)
    table = all_runs.drop(columns="run").assign(recovered=all_runs["weights_correlation"] >= min_correlation)
    return writer.write(
        Fields(uns={"table": table.groupby("component", sort=False).mean().reset_index(), "runs": all_runs}), params
    )


def _restore_arguments(
    container: Container, entry: Mapping[str, Any], result: Components, user_supplied: dict[str, Any]
) -> dict[str, Any]:
    """Return the arguments of the stored call, with the number of components and the embedding fixed."""
    settings = {name: _deserialize_argument(value) for name, value in entry["params"].items()}
    if "selection" in entry and (count := get_component_method(entry["function"]).n_components_argument):
        settings[count] = len(result.names)
    for name in container.adata.obsm:
        if entry.get("input") == f".obsm[{name!r}]":
            settings["use_rep"] = name  # otherwise each subsample would get a new embedding
    unstored = [name for name, value in settings.items() if isinstance(value, str) and value.startswith("<")]
    if "mask_var" in unstored:
        genes = container.get_gene_names(use_raw=settings.get("use_raw", False))
        settings["mask_var"] = find_genes(genes, result.genes) >= 0
    if missing := [name for name in unstored if name not in ("mask_obs", "mask_var", "rng", *user_supplied)]:
        raise InputError(
            f"The fit was given {format_items(missing)}, which a result does not store. Pass it here again."
        )
    return settings | user_supplied


def _deserialize_argument(value: Any) -> Any:
    return value.tolist() if isinstance(value, np.ndarray | np.generic) else deserialize_param(value)


def _compare_with_refit(result: Components, refit: Components, scopes: Array) -> pd.DataFrame:
    original_weights, refit_weights = result.weights[refit.mask[result.mask]], refit.weights[result.mask[refit.mask]]
    matches, weights = match_columns(original_weights, refit_weights)
    # Exclude the zeros outside a context, which would correlate any two of its programs.
    for i, active in enumerate(scopes[result.mask & refit.mask].T):
        if matches[i] >= 0 and active.any() and not active.all():
            weights[i] = correlate_columns(
                original_weights[active][:, [i]], refit_weights[active][:, [matches[i]]]
            ).item()
    table = pd.DataFrame({"component": result.names, "weights_correlation": weights})
    # Both fits name genes alike, so inexact matching of the others would only cost time.
    gene_indices, in_both = np.full(len(result.genes), -1), pd.Index(result.genes).isin(refit.genes)
    gene_indices[in_both] = find_genes(result.genes[in_both], refit.genes)
    if (shared := gene_indices >= 0).any():
        genes = correlate_columns(result.scores[shared], refit.scores[gene_indices[shared]])
        table["genes_correlation"] = np.where(matches >= 0, genes[np.arange(len(matches)), matches], 0)
    return table
