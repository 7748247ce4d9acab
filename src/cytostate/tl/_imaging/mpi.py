"""The multivariate proliferation index."""

from collections.abc import Sequence

import numpy as np
import pandas as pd

from cytostate._api import public_function
from cytostate._data.container import Container, Data, Groups, Mask
from cytostate._domain.coordinates import resolve_sample_key
from cytostate._domain.marker_matrix import (
    compute_unimodal_fractions,
    format_unimodal_hint,
    get_marker_parents,
    read_markers,
)
from cytostate._domain.marker_names import ARREST, PROLIFERATION, find_markers, get_canonical_name, make_marker_error
from cytostate._errors import InputError
from cytostate._messages import format_items, logger, warn_user
from cytostate._methods.imaging.calls import call_mpi, simulate_gate_shifts
from cytostate._methods.imaging.usable_values import split_by_sample, subsample_cells
from cytostate._numerics.blocks import Array
from cytostate._results.keys import get_weights_key
from cytostate._results.serialization import serialize_params
from cytostate._results.store import Fields, Writer, expand_labels, expand_to_all_obs, list_result_keys
from cytostate._validation import as_names

from .label_counts import count_labels

_STATES = ("arrested", "non-proliferative", "proliferative")
_INTERVAL_CELLS = 5000  # per sample
_TUMOUR_LABELS = {"epithelial", "tumour", "tumor", "malignant", "cancer"}


@public_function
def mpi(
    data: Data,
    *,
    proliferation: str | Sequence[str] | None = None,
    arrest: str | Sequence[str] | None = None,
    proliferation_threshold: float = 0,
    arrest_threshold: float = 0.5,
    gate_sd: float = 0.15,
    sample_key: str | None = None,
    mod: str | None = None,
    layer: str | None = None,
    mask_obs: Mask = None,
    key_added: str = "mpi",
    copy: bool = False,
    n_jobs: int | None = None,
) -> "Data | None":
    """Compute the multivariate proliferation index (MPI) of Gaglia et al. 2022 (Nature Cell Biology) for each cell.

    A cell is arrested if its highest arrest marker exceeds `arrest_threshold`. Otherwise it is proliferative if its
    proliferation markers, without the lowest, sum to more than `proliferation_threshold`; of two markers the mean
    counts. Expects normalised markers: the layer that `pp.normalize_markers` wrote, else `.X`. Takes backed and Dask
    input. Markers that `pp.normalize_markers` found unimodal give a warning, or an error if they are at least half of
    the proliferation markers.

    Parameters
    ----------
    proliferation
        The proliferation markers. By default those of Ki-67, PCNA and MCM2 that the panel has.
    arrest
        The arrest markers; ``[]`` for none. By default those of p21 and p27 that the panel has.
    proliferation_threshold
        The score above which a cell is proliferative.
    arrest_threshold
        The score above which a cell is arrested. The paper tunes it between 0.25 and 0.75.
    gate_sd
        The standard deviation, in normalised units, of the random gate shifts that give each fraction a 95% interval.
        The default is the median distance between automatic and manual gates.
    sample_key
        The column of `.obs` by which to give the fractions. By default the conventional sample column.
    mask_obs
        The cells to label: a boolean array, or a boolean column of `.obs`. By default the epithelial (or "tumour")
        cells if `lineage` has run, and else all.

    Returns
    -------
    `.obs[key_added]`
        Ordered labels, whose code minus 1 is the paper's index: "arrested", "non-proliferative", "proliferative".
        Cells that are masked or lack a marker are "excluded".
    `.obsm["X_" + key_added]`
        The proliferation score and the arrest score.
    `.uns[key_added]`
        The markers used (`proliferation`, `arrest`), the `cells` selected, and a `table` with each sample's `n_cells`,
        the fractions `arrested`, `non_proliferative` and `proliferative`, and `ki67_positive` among the same cells
        (NaN unless Ki-67 is one of the markers used). Each fraction has an interval, as in `arrested_low` and
        `arrested_high`.

    Examples
    --------
    >>> import cytostate as cs
    >>> adata = cs.datasets.tissue(1000)
    >>> cs.pp.normalize_markers(adata)
    >>> cs.tl.mpi(adata)
    >>> list(adata.uns["mpi"]["table"].columns[:6])
    ['sample', 'n_cells', 'arrested', 'non_proliferative', 'proliferative', 'ki67_positive']
    """
    params = serialize_params(locals())
    if not np.isfinite([proliferation_threshold, arrest_threshold]).all():
        raise InputError("proliferation_threshold and arrest_threshold must be finite numbers.")
    if not 0 <= gate_sd < np.inf:
        raise InputError(f"gate_sd must be finite and at least 0; got {gate_sd!r}.")
    container = Container(data, mod)
    parents, cells = get_marker_parents(container, layer), "all" if mask_obs is None else "mask_obs"
    if mask_obs is None and (lineage := _find_lineage_key(container)) is not None:
        tumour = _find_tumour_labels(container, lineage)
        mask_obs, cells = container.get_column(lineage).isin(tumour).to_numpy(), f"{lineage}: {', '.join(tumour)}"
        parents.append(lineage)
    outputs = [f"obs/{key_added}", f"obsm/{get_weights_key(key_added)}"]
    writer = Writer(container, key_added, "mpi", copy=copy, output_fields=outputs, parents=parents)
    proliferation_indices, arrest_indices = _select_markers(container.get_gene_names(), proliferation, arrest)
    matrix = read_markers(
        container, proliferation_indices + arrest_indices, layer=layer, mask_obs=mask_obs, n_jobs=n_jobs
    )
    samples = container.get_groups(resolve_sample_key(container, sample_key), matrix.obs_mask)
    logger.info("MPI from %s; cells: %s.", format_items(matrix.genes), cells)
    ki67 = next((j for j, name in enumerate(matrix.genes) if get_canonical_name(name) == "Ki-67"), -1)
    arguments = len(proliferation_indices), np.array([proliferation_threshold, arrest_threshold], np.float32), ki67
    codes, scores, is_ki67_positive = matrix.rows.map_concat(call_mpi, *arguments)
    counts = count_labels(codes, len(_STATES), samples, matrix.genes)
    n_ki67 = np.bincount(samples.codes[is_ki67_positive], minlength=len(samples)) + (np.nan if ki67 < 0 else 0)
    changes = [np.zeros((2, 4))] * len(samples)
    if gate_sd:
        indices = subsample_cells(samples.codes, codes >= 0, _INTERVAL_CELLS)
        values = split_by_sample(np.asarray(matrix.rows.take(indices)), samples.codes[indices], len(samples))
        changes = matrix.threads.map(lambda sample: simulate_gate_shifts(sample, *arguments, gate_sd), values)
    uns = {
        "table": _build_table(samples, np.column_stack([counts, n_ki67]), np.array(changes)),
        "proliferation": matrix.genes[: len(proliferation_indices)],
        "arrest": matrix.genes[len(proliferation_indices) :],
        "cells": cells,
        "input": matrix.origin,
    }
    _check_unimodal_markers(matrix.genes, compute_unimodal_fractions(container, matrix), len(proliferation_indices))
    if proliferation is None and len(proliferation_indices) == 1:
        warn_user(f"Of {format_items(PROLIFERATION)}, only {matrix.genes[0]!r} is present; MPI uses that marker alone.")
    if arrest is None and not arrest_indices:
        warn_user(
            f"The panel has none of {format_items(ARREST)}, so no cell can be arrested. Name others with arrest=."
        )
    fields = Fields(
        uns=uns,
        obs={key_added: expand_labels(codes, _STATES, matrix.obs_mask, ordered=True)},
        obsm={get_weights_key(key_added): expand_to_all_obs(scores, matrix.obs_mask)},
    )
    return writer.write(fields, params)


def _find_lineage_key(container: Container) -> str | None:
    keys = list_result_keys(container.adata, "lineage")
    if get_weights_key("lineage") in container.adata.obsm and container.has_column("lineage"):
        return "lineage"  # also after anndata.concat, which drops .uns
    if len(keys) > 1:
        raise InputError(f"There are several lineage calls: {format_items(keys)}. Pick the tumour cells with mask_obs.")
    return next(iter(keys), None)


def _find_tumour_labels(container: Container, key: str) -> list[str]:
    labels = container.get_column(key).dropna().unique()
    tumour = [label for label in labels if str(label).lower() in _TUMOUR_LABELS]
    if not tumour:
        raise InputError(
            f"No cell in .obs[{key!r}] is labelled epithelial or tumour; the labels are {format_items(labels)}. "
            f"Pick the cells with mask_obs, as in mask_obs=adata.obs[{key!r}] == {format_items(labels[:1])}."
        )
    return tumour


def _select_markers(
    names: Array, proliferation: str | Sequence[str] | None, arrest: str | Sequence[str] | None
) -> tuple[list[int], list[int]]:
    proliferation_indices, arrest_indices = (
        list(
            find_markers(
                default if requested is None else as_names(requested), names, required=requested is not None
            ).values()
        )
        for requested, default in ((proliferation, PROLIFERATION), (arrest, ARREST))
    )
    if not proliferation_indices:
        raise make_marker_error(PROLIFERATION, names, "Name the proliferation markers with proliferation=.")
    if shared := sorted(set(proliferation_indices) & set(arrest_indices)):
        raise InputError(f"{format_items(names[shared])} cannot mark both proliferation and arrest.")
    return proliferation_indices, arrest_indices


def _check_unimodal_markers(markers: Array, unimodal_fractions: Array, n_proliferation: int) -> None:
    """Warn about unimodal markers; raise if they are at least half of the proliferation markers."""
    if not unimodal_fractions.any():
        return
    unimodal_markers = markers[unimodal_fractions > 0]
    cause = f"{format_items(unimodal_markers, 20)} formed one population, which was taken as negative"
    if 2 * np.count_nonzero(unimodal_fractions[:n_proliferation] > 0.5) >= n_proliferation:
        raise InputError(
            f"The index would be a guess: in most cells, {cause}. {format_unimodal_hint(unimodal_markers[0])}"
        )
    warn_user(f"The index may be wrong where {cause}. {format_unimodal_hint(unimodal_markers[0])}")


def _build_table(samples: Groups, counts: Array, changes: Array) -> pd.DataFrame:
    """Return the fractions and their intervals, from `counts` (n_samples, 4) and their `changes` (n_samples, 2, 4)."""
    n_cells = counts[:, : len(_STATES)].sum(axis=1).astype(np.int64)
    fractions = counts / np.where(n_cells > 0, n_cells, np.nan)[:, None]
    bounds = {"low": changes[:, 0].clip(max=0), "high": changes[:, 1].clip(min=0)}
    names = [*(state.replace("-", "_") for state in _STATES), "ki67_positive"]
    intervals = {
        f"{name}_{bound}": (fractions[:, k] + change[:, k]).clip(0, 1)
        for k, name in enumerate(names)
        for bound, change in bounds.items()
    }
    return pd.DataFrame(
        {**samples.table, "n_cells": n_cells, **dict(zip(names, fractions.T, strict=True)), **intervals}
    )
