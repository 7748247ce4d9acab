"""Input of `tl.map_spots`: the states and counts of the reference, and the genes shared with the spots."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pandas as pd
from scipy import sparse

from cytostate._data.container import Container
from cytostate._data.gene_names import match_genes
from cytostate._data.matrix import Matrix, read_matrix
from cytostate._domain.coordinates import SPATIAL, has_coordinates, read_coordinates
from cytostate._errors import InputError, InputTypeError
from cytostate._messages import format_items, logger
from cytostate._methods.mapping.states import cluster_states
from cytostate._methods.spatial.neighborhood import build_neighbor_graph
from cytostate._numerics.blocks import Array
from cytostate._numerics.moments import compute_column_moments, compute_row_sums
from cytostate._results.components import Components, is_components, read_components
from cytostate._results.store import EXCLUDED, UNCOMMITTED, is_result, list_result_keys
from cytostate._validation import MAX_COMPONENTS, make_key_error

_MIN_SHARED_FRACTION = 0.1  # of the shorter gene list; fewer matches indicate different identifier types
_N_NEIGHBORS = 8  # the adjacent bins of a square grid


@dataclass(frozen=True)
class SpotReference:
    """The single-cell reference and its partition into states."""

    cells: Matrix
    states: Array  # (n_cells,) state codes
    names: list[str]  # state names
    fit: Components | None  # with the weights of these cells; None if the states are labels


def read_fit(source: Container, key: str) -> tuple[Components | None, Mapping[str, Any]]:
    """Return the component result `key` and its `.uns` entry, or None and a placeholder for a label column."""
    entry = source.adata.uns.get(key)
    if is_result(entry) and (is_components(entry) or not source.has_column(key)):
        return read_components(source, key), entry
    if not source.has_column(key):
        available = [*list_result_keys(source.adata), *source.adata.obs.columns]
        raise make_key_error(key, "the reference's results or .obs", available, "The spots come first, then the cells.")
    return None, {"method": "map_spots"}


def read_labelled_reference(source: Container, key: str, **matrix_options: Any) -> SpotReference:
    """Read the cells that have a label in the column `key`."""
    column = source.get_column(key)
    if pd.api.types.is_float_dtype(column) and (column.dropna() % 1 != 0).any():
        raise InputTypeError(f"The reference's .obs[{key!r}] holds fractional numbers. Name a column of labels.")
    labels = pd.Categorical(column).rename_categories(str)
    mask = ~(labels.isna() | labels.isin([EXCLUDED, UNCOMMITTED]))
    labels = labels[mask].remove_unused_categories()
    if not 2 <= len(labels.categories) <= MAX_COMPONENTS:
        raise InputError(
            f"{key!r} puts the reference's cells in {len(labels.categories):,} states, but a mixture needs 2 to "
            f"{MAX_COMPONENTS}. Name a column of cell types or clusters."
        )
    return SpotReference(
        _read_cells(source, mask, **matrix_options), labels.codes.astype(np.int64), list(labels.categories), None
    )


def read_fitted_reference(
    source: Container, fit: Components, rng: np.random.Generator, **matrix_options: Any
) -> SpotReference:
    """Read the cells that have weights and counts, and cluster them into states."""
    cells = _read_cells(source, fit.mask, **matrix_options)
    if not (has_counts := cells.rows.map_concat(compute_row_sums) > 0).all():
        fit = replace(fit, weights=fit.weights[has_counts], mask=restrict_mask(fit.mask, has_counts))
        cells = _read_cells(source, fit.mask, **matrix_options)
    states = cluster_states(cells.rows, fit.weights, rng)
    if states.max() == 0:
        raise InputError(f"The reference's {len(states)} cells cannot be clustered. Pass more, or more varied, cells.")
    return SpotReference(cells, states, [f"group {i + 1}" for i in range(states.max() + 1)], fit)


def match_detected_genes(reference: SpotReference, counts: Array, spots: Matrix, spot_names: pd.Index) -> Array:
    """Return the spot column of each reference gene, or -1 unless both datasets detect it."""
    cells, names = reference.cells, reference.names
    min_genes = max(len(names), int(_MIN_SHARED_FRACTION * min(len(cells.genes), len(spots.genes))))
    columns = match_genes(
        cells.identifiers,
        spots.identifiers,
        source="the reference",
        min_fraction=0,
        min_genes=min_genes,
        obs_names=spot_names,
    )
    detected = (counts.sum(axis=0) > 0) & (compute_column_moments(spots.rows).total[columns] > 0)
    columns = np.where(detected, columns, -1)
    if undetected_states := [name for name, row in zip(names, counts, strict=True) if not row[columns >= 0].any()]:
        raise InputError(
            f"No gene that the spots detect has a count in {format_items(undetected_states)}. Remove those cells."
        )
    return columns


def build_spot_graph(
    container: Container, spots: Matrix, sample_key: str | None, spatial_key: str | None
) -> sparse.csr_array | None:
    """Return the spots' spatial neighbour graph, or `None` if the default arguments find no usable coordinates."""
    if spatial_key is None or (spatial_key == SPATIAL and not has_coordinates(container)):
        return None
    try:
        coordinates = read_coordinates(container, spots.obs_mask, sample_key, spatial_key)
    except InputError as error:
        if spatial_key != SPATIAL or sample_key is not None:
            raise
        logger.info("Solving each spot without its neighbours. %s", error)
        return None
    samples, all_spots = coordinates.samples.get_member_indices(), np.ones(spots.rows.shape[0], dtype=bool)
    return build_neighbor_graph(coordinates.points, samples, all_spots, all_spots, _N_NEIGHBORS, spots.threads)


def restrict_mask(mask: Array, submask: Array) -> Array:
    """Return `mask` restricted by `submask`, which has one entry per True value of `mask`."""
    mask = mask.copy()
    mask[mask] = submask
    return mask


def _read_cells(source: Container, mask: Array, **matrix_options: Any) -> Matrix:
    try:
        return read_matrix(source, "counts", is_reference=True, mask_obs=mask, layout="csr", **matrix_options)
    except InputError as error:
        raise type(error)(f"In the reference: {error}") from None
