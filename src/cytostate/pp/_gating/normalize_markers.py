"""Gate marker intensities, and normalize them so that 0 is the gate."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any, Literal, get_args

import numpy as np
import pandas as pd
from scipy import sparse

from cytostate._api import public_function
from cytostate._data.container import Container, Data, Mask
from cytostate._data.layers import build_layer
from cytostate._data.matrix import get_stored_matrix, read_matrix
from cytostate._domain.coordinates import resolve_sample_key
from cytostate._domain.marker_matrix import (
    INTENSITY_OPTIONS,
    NORMALIZED,
    encode_unimodal_markers,
    format_unimodal_hint,
    read_qc,
)
from cytostate._domain.marker_names import (
    ABUNDANT,
    T_CELL,
    find_markers,
    get_canonical_name,
    is_blank,
    is_dna,
)
from cytostate._errors import InputError
from cytostate._messages import format_items, warn_user
from cytostate._methods.imaging.gating import MarkerRequest, fit_gates
from cytostate._methods.imaging.histograms import N_BINS, ChannelHistogram, compute_histograms
from cytostate._methods.imaging.mixture_gates import Model
from cytostate._methods.imaging.normalization import count_calls, normalize_intensities
from cytostate._methods.imaging.panel_gating import Panel
from cytostate._methods.imaging.usable_values import (
    ValueFilter,
    compute_subsample_limit,
    find_loss_indicators,
    subsample_cells,
)
from cytostate._numerics.blocks import Array
from cytostate._numerics.row_blocks import RowBlocks
from cytostate._results.keys import get_unimodal_markers_key, get_unusable_key
from cytostate._results.serialization import deserialize_param, serialize_params
from cytostate._results.store import Fields, Writer
from cytostate._validation import check_choice, check_memory

from .gate_table import COHORT_POSITIVE_WARNING, UNIMODAL_WARNING, summarize_gates
from .input_checks import check_raw_gates, check_uncentered, check_untransformed
from .manual_gates import assign_gates, match_batches, parse_gate_table

_MAX_MARKERS = 2000


@public_function
def normalize_markers(
    data: Data,
    *,
    gates: Mapping[str, float] | pd.Series | pd.DataFrame | None = None,
    gate_scale: Literal["raw", "log1p", "log2"] | None = None,
    batch_key: str | None = None,
    model: Model | Mapping[str, Model] = "auto",
    positive_share: float | Mapping[str, float] | None = None,
    qc_key: str | None = None,
    mod: str | None = None,
    layer: str | None = None,
    mask_obs: Mask = None,
    key_added: str = NORMALIZED,
    copy: bool = False,
    n_jobs: int | None = None,
) -> "Data | None":
    """Gate each marker into positive and negative cells, and normalize it so that 0 is the gate.

    A value is above 0 exactly if the raw intensity is above the gate, and 1 is the distance from the negative to the
    positive cells, as in Gaglia et al. 2022 (Nature Cell Biology). The default gates are fitted per sample, shrunk to
    the cohort, and depend on neither the gain nor the offset of the intensities. Expects raw or background-subtracted
    intensities, which may hold NaN. Takes backed and Dask input. Check the gates with :func:`~cytostate.pl.gates`.

    Parameters
    ----------
    gates
        Manual gates: a dict, or a table of markers x slides (scimap), slides x markers, or one row per slide and
        marker. Gates of some samples are transferred to the others after alignment. The table that an earlier call
        stored applies its gates and scales to new slides.
    gate_scale
        The scale of `gates`. scimap saves "log1p"; "log2" means ``log2(raw + 1)``. By default they are raw
        intensities, and gates that look like logarithms raise an error.
    batch_key
        The column of `.obs` whose groups are gated separately. By default, "auto" uses the conventional sample
        column, and the other models fit all cells together.
    model
        The model, for all markers or by marker. "auto" thresholds at a valley or knee of the histogram. "two" and
        "three" fit a Gaussian mixture to ``log2(raw + 1)``. "background" gates three standard deviations above the
        median, and "foreground" below it, for a marker that nearly all cells express. "rare" and "quantile" start from
        `positive_share`. "peaks" is the authors' choice among these by the peaks of a kernel density.
    positive_share
        The assumed fraction of positive cells, for all markers or by marker.
    qc_key
        The result of `segmentation_qc` to apply. By default the one that is stored, if any.
    mask_obs
        The cells that fit the gates: a boolean array, or a boolean column of `.obs`. All cells are transformed.

    Returns
    -------
    `.layers[key_added]`
        The normalised values. They are NaN only where the raw value is not finite.
    `.layers[key_added + "_unusable"]`
        The values that failed QC or are a lost cell's zero (sparse, boolean). Later tools skip them.
    `.obs[key_added + "_undecided"]`
        The markers that are unimodal in the cell's sample, and were taken as negative without evidence.
    `.uns[key_added]["table"]`
        A row per marker and sample (`batch`, if there are several): `model`, the raw `gate`, its log2 `cutoff`,
        `scale`, `background`, `positive_share` among the `n_cells` usable cells, `n_lost`, a `confidence` from 0 to 1,
        a `warning`, and for mixture models the weight, mean and sd of both Gaussians and `log_likelihood`.
    `.uns[key_added]["histogram"]`
        Arrays with the same rows: the bins' `edges` in log2 units, their `counts`, and the counts that the `negative`
        and the `positive` Gaussian expect (NaN without a mixture).

    Examples
    --------
    >>> import cytostate as cs
    >>> adata = cs.datasets.tissue(1000, n_samples=1)
    >>> cs.pp.normalize_markers(adata, gates={"Ki-67": 1000})
    >>> adata.uns["markers_normalized"]["table"].set_index("marker").loc[["Ki67", "PCNA"], "model"].tolist()
    ['manual', 'valley']
    """
    params = serialize_params(locals())
    check_choice("gate_scale", gate_scale, [None, "raw", "log1p", "log2"])
    container = Container(data, mod)
    if container.adata.n_vars > _MAX_MARKERS:
        raise InputError(
            f"The data have {container.adata.n_vars:,} features, and the limit is {_MAX_MARKERS:,} markers. "
            "This call is for the intensities of an imaging panel: pass only those columns."
        )
    qc_keys, n_passed, rounds = read_qc(container, qc_key)
    outputs = [f"layers/{key_added}"]
    writer = Writer(container, key_added, "normalize_markers", copy=copy, output_fields=outputs, parents=qc_keys)
    if layer == key_added:
        raise InputError(f"layer={layer!r} is the layer that this call writes. Pass the raw intensities.")
    markers = container.get_gene_names()
    models = _read_models(deserialize_param(model), deserialize_param(positive_share), markers)
    gate_table = parse_gate_table(gates, gate_scale, markers)
    codes, labels, requests = _build_requests(container, gate_table, models, batch_key)
    # A value must be compared with its gate in its stored precision.
    dtype = np.float64 if get_stored_matrix(container, layer, False).dtype == np.float64 else np.float32
    matrix = read_matrix(container, "anything", layer=layer, dtype=dtype, n_jobs=n_jobs, **INTENSITY_OPTIONS)
    if (gate_table["gate"] < 0).any() and not matrix.summary.n_negative.any():
        raise InputError(f"gates holds {gate_table['gate'].min():g}, but no intensity is negative. Check gate_scale.")

    n_passed_in_fit = n_passed * container.get_obs_mask(mask_obs)
    indices = subsample_cells(codes, n_passed_in_fit > 0, compute_subsample_limit(len(labels), len(markers)))
    values = np.asarray(matrix.rows.take(indices))
    indicators = find_loss_indicators(values, codes[indices], len(labels), _find_dna_channels(markers, rounds))
    fit_filter = ValueFilter(codes, n_passed_in_fit, rounds, indicators)
    samples = fit_filter.mask_subsample(values, indices)
    if layer is None:
        check_uncentered(matrix)
        check_untransformed(samples)
    if gate_scale is None:
        check_raw_gates(requests, samples)
    panel = _describe_panel(markers)
    histograms = _compute_histograms(matrix.rows, fit_filter, requests, is_pooled=batch_key is None)
    fits = fit_gates(requests, samples, histograms, panel, matrix.threads)

    raw_gates = np.array([[fit.gate for fit in sample] for sample in fits], dtype=np.float64)
    n_usable, n_positive = fit_filter.mask_rows(matrix.rows).map_sum(count_calls, raw_gates, by_row=[codes])
    unusable = sparse.csr_matrix(matrix.rows.shape, dtype=bool)
    if n_usable.sum() < len(codes) * len(markers):
        unusable = sparse.csr_matrix(replace(fit_filter, n_passed=n_passed).flag_values(matrix.rows))
    counts = np.array([n_usable, n_positive, fit_filter.count_lost(unusable)])
    table, histogram = summarize_gates(markers, labels, batch_key, fits, samples, counts)
    _warn_about_unimodal_markers(table[np.tile(panel.is_stain, len(labels))])
    is_unimodal = np.array([[fit.is_unimodal for fit in sample] for sample in fits]) & panel.is_stain
    fields = Fields(
        uns={"table": table, "histogram": histogram, "input": matrix.origin},
        obs={get_unimodal_markers_key(key_added): encode_unimodal_markers(markers, is_unimodal, codes)},
        layers={
            key_added: build_layer(matrix, normalize_intensities(matrix.rows, codes, fits), dense=True),
            # Written even if empty, since anndata.concat keeps only the layers that all objects have.
            get_unusable_key(key_added): unusable,
        },
    )
    return writer.write(fields, params)


def _read_models(model: Any, fraction: Any, markers: Array) -> list[tuple[Model, float | None]]:
    """Return each marker's model and assumed positive fraction."""
    models = list(
        zip(_expand_to_markers(model, markers, "auto"), _expand_to_markers(fraction, markers, None), strict=True)
    )
    for marker, (name, value) in zip(markers, models, strict=True):
        check_choice("model", name, get_args(Model))
        if name in ("rare", "quantile") and not (value is not None and 0 < value < 1):
            raise InputError(f"model={name!r} needs a positive_share between 0 and 1 for {marker!r}.")
    if fraction is not None and not any(name in ("rare", "quantile") for name, _ in models):
        raise InputError("positive_share is used by model='rare' and model='quantile' only. Pass one of them.")
    return models


def _expand_to_markers(value: Any, markers: Array, default: Any) -> list[Any]:
    if not isinstance(value, Mapping):
        return [value] * len(markers)
    by_index = {index: value[name] for name, index in find_markers(value, markers).items()}
    return [by_index.get(index, default) for index in range(len(markers))]


def _build_requests(
    container: Container, gate_table: pd.DataFrame, models: list[tuple[Model, float | None]], batch_key: str | None
) -> tuple[Array, list[str], list[MarkerRequest]]:
    """Return each cell's sample code, the sample labels, and the request for each marker.

    Without `batch_key`, the cells are split by sample only if a gate can differ between samples.
    """
    try:
        groups = container.get_groups(resolve_sample_key(container, batch_key), missing=batch_key is None)
    except InputError as error:
        raise InputError(str(error).replace("sample_key", "batch_key")) from None
    codes, labels = groups.codes, groups.labels[: len(groups)]
    if (codes < 0).any():
        codes, labels = np.where(codes < 0, len(labels), codes), [*labels, "unlabelled"]
    gates = assign_gates(gate_table, labels, len(models), has_batch_key=batch_key is not None)
    requests = [
        MarkerRequest(name, *model, marker_gates)
        for name, model, marker_gates in zip(container.get_gene_names(), models, gates, strict=True)
    ]
    names_samples = match_batches(gate_table["batch"], labels).notna().any()
    if batch_key is None and not names_samples and not any(request.needs_threshold for request in requests):
        return np.zeros_like(codes), ["all"], [replace(request, gates=request.gates[:1]) for request in requests]
    return codes, labels, requests


def _describe_panel(markers: Array) -> Panel:
    names = [get_canonical_name(marker) or "" for marker in markers]
    is_stain = np.array([not (is_dna(marker) or is_blank(marker)) for marker in markers])
    return Panel(is_stain, np.isin(names, ABUNDANT), np.outer(np.isin(names, T_CELL), np.isin(names, "CD45")))


def _find_dna_channels(markers: Array, rounds: Array) -> Array:
    """Return the index of the DNA channel of each marker's staining round, or -1 if the panel has none."""
    channels = np.flatnonzero([is_dna(marker) for marker in markers])
    if not len(channels):
        return np.full(len(markers), -1)
    if rounds.any() and rounds.max() < len(channels):
        return channels[rounds]
    return channels[(np.searchsorted(channels, np.arange(len(markers)), "right") - 1).clip(min=0)]


def _compute_histograms(
    rows: RowBlocks, value_filter: ValueFilter, requests: Sequence[MarkerRequest], *, is_pooled: bool
) -> list[list[ChannelHistogram]]:
    """Return the histograms by marker and sample, if any marker needs them. Pooled samples share one histogram."""
    if not any(request.needs_histogram for request in requests):
        return [[] for _ in requests]
    codes, n_samples = value_filter.samples, len(value_filter.indicators)
    # The histograms count all zeros, lost or not, in their trimmed tail.
    rows = replace(value_filter, indicators=np.full_like(value_filter.indicators, -1)).mask_rows(rows)
    if is_pooled:
        return [[histogram] * n_samples for histogram in compute_histograms(rows, np.zeros_like(codes), 1)[0]]
    n_bytes = 16 * N_BINS * n_samples * len(requests)
    check_memory(n_bytes, "The histograms of all batches", "Use a batch_key with fewer batches.")
    return [list(histograms) for histograms in zip(*compute_histograms(rows, codes, n_samples), strict=True)]


def _warn_about_unimodal_markers(table: pd.DataFrame) -> None:
    names = table["marker"] + " in " + table["batch"] if "batch" in table else table["marker"]
    if (is_negative := table["warning"] == UNIMODAL_WARNING).any():
        warn_user(
            f"{format_items(names[is_negative], 20)}: the cells form one population, which was taken as negative. "
            + format_unimodal_hint(table["marker"][is_negative].iloc[0])
        )
    if (is_positive := table["warning"] == COHORT_POSITIVE_WARNING).any():
        warn_user(
            f"{format_items(names[is_positive], 20)}: the cells form one population, which was taken as positive since "
            "it lies above the gate of the pooled samples. If it is background, pass its gate in gates=."
        )
