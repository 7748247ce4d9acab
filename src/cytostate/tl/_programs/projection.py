"""Usages of a stored GMDF model's programs in new cells."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import pandas as pd

from cytostate._data.matrix import Expect
from cytostate._data.normalization import Normalization, convert_to_normalization
from cytostate._messages import logger
from cytostate._methods.programs.design import SHARED
from cytostate._methods.programs.scaling import build_column_index_map
from cytostate._methods.programs.usages import project_block
from cytostate._numerics.blocks import Array
from cytostate._results.components import Components
from cytostate._results.projection import Projection, Query

from .contexts import build_membership, convert_to_strings


def project_programs(query: Query, result: Components) -> Projection:
    """Scale each cell with its dataset's training factors, and solve for the usages of the active programs.

    A dataset that is new to the model gets the pooled factors. If the model restricts usages to their scopes, it gets
    the shared programs and those of each training context that its columns name.
    """
    model = result.model
    expect: Expect = "nonnegative" if model["log_input"] else "linear"
    matrix, columns = query.read(expect, result.genes[model["selected"]], layout="csr")
    rows = matrix.rows
    if model["log_input"]:
        rows = convert_to_normalization(matrix, columns, Normalization.from_model(model), query.input_scale)
    datasets, factors, active_mask = _match_datasets(query, model)
    is_matched = columns >= 0
    usages, error = rows.map_concat(
        project_block,
        _compute_library_weights(query.find_genes(result.genes, matrix), model["depth_shares"], len(matrix.genes)),
        np.ascontiguousarray(factors[:, is_matched]),
        build_column_index_map(columns[is_matched], len(matrix.genes)),
        np.asarray(model["programs"])[is_matched],
        active_mask,
        by_row=[datasets],
    )
    return Projection(usages, error, "share of the scaled cell's squared norm left unexplained")


def _compute_library_weights(indices: Array, fractions: Array, n_columns: int) -> Array:
    """Return gene weights that give the library size over the model's genes, corrected for missing genes."""
    weights = np.zeros(n_columns)
    weights[indices[indices >= 0]] = fractions.sum() / fractions[indices >= 0].sum()
    return weights


def _match_datasets(query: Query, model: Mapping[str, Any]) -> tuple[Array, Array, Array]:
    """Return each cell's dataset index, and each dataset's gene factors and mask of active programs."""
    keys = np.asarray(model["dataset_keys"]).tolist()
    groups = query.container.get_groups([key for key in keys if query.container.has_column(key)], query.mask)
    table = convert_to_strings(groups.table).reindex(columns=keys)
    trained = {tuple(row): i for i, row in enumerate(np.asarray(model["dataset_values"]).tolist())}
    training_index = np.array([trained.get(row, -1) for row in table.itertuples(index=False, name=None)])
    if (training_index < 0).any():
        logger.info("%d datasets are new to the model, and get its pooled gene scales.", (training_index < 0).sum())

    scopes = np.asarray(model["scopes"])
    active_mask = np.ones((len(table), len(scopes)), dtype=bool)
    if model.get("restrict_usages", True):
        in_context = build_membership(table, pd.DataFrame(model["contexts"]))[:, np.maximum(scopes, 0)]
        new_mask = np.where(scopes >= 0, in_context, scopes == SHARED)
        active_mask = np.where(training_index[:, None] >= 0, model["reach"][training_index], new_mask)
    return groups.codes, np.vstack([model["factors"], model["pooled_factors"]])[training_index], active_mask
