"""Proportions of new samples under a stored `xdec` model."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial

import numpy as np

from cytostate._data.container import Container
from cytostate._methods.deconvolution.model import Mixture
from cytostate._methods.deconvolution.reference_guided import GuidedModel, project_samples
from cytostate._methods.deconvolution.states import StateModel
from cytostate._numerics.blocks import Array, Block, as_dense
from cytostate._results.components import Components
from cytostate._results.projection import Projection, Query
from cytostate._results.serialization import deserialize_dataclass

from .inputs import check_samples_expressed, mask_missing_genes


def project_proportions(query: Query, result: Components) -> Projection:
    """Prepare each sample by itself, as the training samples were, and solve for its proportions."""
    solve: Callable[[Array, Array], tuple[Array, Array]]
    if "regression" in result.model:
        model = deserialize_dataclass(GuidedModel, result.model)
        states = [deserialize_dataclass(StateModel, stored) for stored in result.model["states"].values()]
        solve, informative = partial(project_samples, model, states), model.regression.genes
        error_kind = "norm of the log residuals over that of the centred log sample"
    else:
        mixture = deserialize_dataclass(Mixture, result.model)
        solve, informative = mixture.project_samples, mixture.informative
        error_kind = "length of the residual over that of the sample"
    container, complete_query = query.container, query
    mask = mask_missing_genes(container, query.layer, query.use_raw, query.mask, None, query.n_jobs)
    if not mask.all():
        adata = container.adata.raw.to_adata() if query.use_raw else container.make_shallow_copy()
        complete_query = replace(query, container=Container(adata[:, mask]), use_raw=False)
    matrix, _ = complete_query.read("linear", result.genes[informative], dtype=np.float64)
    query.report = complete_query.report
    columns = query.find_genes(result.genes, matrix)
    proportions, error, is_expressed = matrix.rows.map_concat(_project_block, solve, columns)
    check_samples_expressed(container, matrix, is_expressed)
    return Projection(proportions, error, error_kind)


def _project_block(
    block: Block, solve: Callable[[Array, Array], tuple[Array, Array]], columns: Array
) -> tuple[Array, Array, Array]:
    values = as_dense(block[:, columns[columns >= 0]])
    is_expressed = values.sum(axis=1) > 0
    values[~is_expressed] = 1  # the error is raised after all blocks are read
    proportions, error = solve(values, columns >= 0)
    return proportions, error, is_expressed & proportions.any(axis=1)
