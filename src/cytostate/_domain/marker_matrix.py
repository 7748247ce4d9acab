"""Read imaging markers, with the values that failed quality control or belong to lost cells set to NaN."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd

from cytostate._data.backends import open_rows
from cytostate._data.container import Container, Mask
from cytostate._data.matrix import Matrix, read_matrix
from cytostate._errors import InputError
from cytostate._messages import format_items
from cytostate._methods.cell_cycle.scaling import fit_marker_scales, scale_markers
from cytostate._methods.imaging.usable_values import compute_subsample_limit, split_by_sample, subsample_cells
from cytostate._numerics.blocks import Array, as_dense
from cytostate._numerics.row_blocks import take_columns
from cytostate._results.keys import get_unimodal_markers_key, get_unusable_key
from cytostate._results.store import find_field_writers, list_result_keys, read_result

NORMALIZED = "markers_normalized"
QC = "segmentation_qc"
INTENSITY_OPTIONS: dict[str, Any] = {"layout": "dense", "input_scale": None}  # of `read_matrix`
_SEPARATOR = " | "


def read_qc(container: Container, qc_key: str | None) -> tuple[list[str], Array, Array]:
    """Return the key of the QC result in a list (or none), the rounds passed by cell, and the round index by marker."""
    adata = container.adata
    keys = list_result_keys(adata, QC) if qc_key is None else [qc_key]
    if not keys:
        # anndata.concat keeps the columns of .obs, but not the markers' rounds in .var.
        passed = container.get_obs_mask(QC if container.has_column(f"{QC}_rounds") else None)
        return [], passed.astype(np.int16), np.zeros(adata.n_vars, dtype=np.int16)
    if len(keys) > 1:
        raise InputError(f"Found several results of segmentation_qc: {format_items(keys)}. Select one with qc_key=.")
    if keys[0] not in list_result_keys(adata, QC):  # per-cell flags stay valid in concatenated objects
        read_result(container, keys[0], QC, made_by="cs.pp.segmentation_qc")
    n_passed, rounds = container.get_column(f"{keys[0]}_rounds"), container.get_var_column(f"{keys[0]}_round")
    return keys, n_passed.to_numpy(dtype=np.int16, copy=True), rounds.to_numpy(dtype=np.int16) - np.int16(1)


def resolve_marker_layer(container: Container, layer: str | None) -> str | None:
    """Return `layer`, else the layer that `pp.normalize_markers` wrote, else `None` for `.X`."""
    adata = container.adata
    if layer is not None:
        return layer
    if NORMALIZED in adata.layers:
        return NORMALIZED
    written = [key for key in list_result_keys(adata, "normalize_markers") if key in adata.layers]
    if len(written) > 1:
        raise InputError(f"Several layers hold normalised markers: {format_items(written)}. Select one with layer=.")
    return written[0] if written else None


def get_marker_parents(container: Container, layer: str | None) -> list[str]:
    """Return the keys of the normalization and QC results on which a result that reads the markers depends."""
    layer = resolve_marker_layer(container, layer)
    return find_field_writers(container, f"layers/{layer}") + _list_unapplied_qc(container, layer)


def read_markers(
    container: Container,
    indices: Sequence[int],
    *,
    layer: str | None = None,
    mask_obs: Mask = None,
    n_jobs: int | None = None,
) -> Matrix:
    """Return dense blocks of the normalized markers `indices`, in that order, with NaN for unusable values.

    Raw intensities in `.X` raise `InputError`; an explicit `layer` is not checked.
    """
    source = resolve_marker_layer(container, layer)
    matrix = _read_columns(container, indices, source, source, mask_obs, n_jobs)
    if source is None and not matrix.summary.n_negative.any():
        raise InputError(
            "This call needs normalised markers, but .X has no negative values, so it looks like raw intensities. "
            "Run cs.pp.normalize_markers(data) first, or pass a layer of normalised values with layer=."
        )
    return matrix


def read_scaled_markers(
    container: Container,
    indices: Sequence[int],
    *,
    layer: str | None = None,
    mask_obs: Mask = None,
    n_jobs: int | None = None,
) -> Matrix:
    """Return blocks like `read_markers`, but scaled from the raw intensities of all cells, without gates.

    An explicit `layer`, or a `.X` with negative values that was not normalized, is returned unchanged.
    """
    normalized = resolve_marker_layer(container, layer)
    params = container.adata.uns.get(normalized, {}).get("params") if layer is None else None
    if layer is not None or (params is not None and params["layer"] not in (None, *container.adata.layers)):
        return read_markers(container, indices, layer=layer, mask_obs=mask_obs, n_jobs=n_jobs)
    source, batch_key = (params["layer"], params["batch_key"]) if params else (None, None)
    matrix = _read_columns(container, indices, source, normalized, mask_obs, n_jobs)
    all_cells = matrix if matrix.obs_mask.all() else _read_columns(container, indices, source, normalized, None, n_jobs)
    if normalized is None and all_cells.summary.n_negative.any():
        return matrix
    batches = container.get_groups(batch_key)
    cells = subsample_cells(batches.codes, all_cells.obs_mask, compute_subsample_limit(len(batches), len(indices)))
    values = split_by_sample(np.asarray(all_cells.rows.take(cells)), batches.codes[cells], len(batches))
    is_log = source is None and "log1p" in container.adata.uns  # scanpy.pp.log1p has transformed .X
    scales = np.array([fit_marker_scales(batch, is_log=is_log) for batch in values])
    return replace(matrix, rows=scale_markers(matrix.rows, batches.codes[matrix.obs_mask], scales))


def encode_unimodal_markers(markers: Array, is_unimodal: Array, samples: Array) -> pd.Categorical:
    """Return the `.obs` column that lists the unimodal markers of each cell's sample, so that subsets keep them.

    `is_unimodal` has shape (n_samples, n_markers), and `samples` holds each cell's sample code.
    """
    codes, lists = pd.factorize(np.array([_SEPARATOR.join(markers[flags]) for flags in is_unimodal], dtype=object))
    return pd.Categorical.from_codes(codes.astype(np.int32)[samples], pd.Index(lists, dtype=str))


def compute_unimodal_fractions(container: Container, matrix: Matrix) -> Array:
    """Return, for each marker of `matrix`, the fraction of its cells in whose sample the marker is unimodal."""
    fractions = np.zeros(len(matrix.genes))
    if matrix.layer is not None and container.has_column(name := get_unimodal_markers_key(matrix.layer)):
        lists = pd.Categorical(container.get_column(name))
        for code, listed in enumerate(lists.categories):
            if (is_listed := np.isin(matrix.genes, str(listed).split(_SEPARATOR))).any():
                fractions += is_listed * np.mean(lists.codes[matrix.obs_mask] == code)
    return fractions


def format_unimodal_hint(marker: str) -> str:
    """Return the sentence that tells how to gate the unimodal `marker`."""
    name = str(marker)
    return (
        f"Inspect the image, and run cs.pp.normalize_markers with model={{{name!r}: 'foreground'}} if nearly all cells "
        f"are positive, with 'background' if nearly none is, or with gates={{{name!r}: ...}}."
    )


def _list_unapplied_qc(container: Container, layer: str | None) -> list[str]:
    """Return the keys of the QC results, unless the normalization of `layer` has already applied one of them."""
    keys = list_result_keys(container.adata, QC)
    is_ours = layer in list_result_keys(container.adata, "normalize_markers")
    return [] if is_ours and set(keys) & set(container.adata.uns[layer]["parents"]) else keys


def _read_columns(
    container: Container,
    indices: Sequence[int],
    source: str | None,
    normalized: str | None,
    mask_obs: Mask,
    n_jobs: int | None,
) -> Matrix:
    """Read the columns `indices` of the layer `source`, masked by QC and by the flags of the layer `normalized`."""
    mask_var = np.isin(np.arange(container.adata.n_vars), indices)
    matrix = read_matrix(
        container, "anything", layer=source, mask_obs=mask_obs, mask_var=mask_var, n_jobs=n_jobs, **INTENSITY_OPTIONS
    )
    rows = matrix.rows
    stored = None if normalized is None else container.adata.layers.get(get_unusable_key(normalized))
    if stored is not None and stored.size:  # the size of a sparse matrix is its number of stored entries
        flags = open_rows(stored, matrix.obs_mask, mask_var, "dense", bool, matrix.threads).collect()
        rows = rows.apply(_mask_values, by_row=[as_dense(flags)])
    for key in _list_unapplied_qc(container, normalized):
        _, n_passed, rounds = read_qc(container, key)
        if n_passed.min() <= rounds.max():
            rows = rows.apply(_mask_values, by_row=[rounds[mask_var] >= n_passed[matrix.obs_mask, None]])
    order = np.searchsorted(np.flatnonzero(mask_var), indices)
    return replace(matrix, rows=take_columns(rows, order), genes=matrix.genes[order])


def _mask_values(block: Array, flags: Array) -> Array:
    return np.where(flags, np.float32(np.nan), block)
