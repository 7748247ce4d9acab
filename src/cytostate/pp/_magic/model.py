"""The stored model of `pp.magic`, and the projection of new cells with it."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from cytostate._data.normalization import Normalization, convert_to_normalization
from cytostate._methods.smoothing.embedding import SmoothedEmbedding, project_cells
from cytostate._methods.smoothing.graph import AffinityKernel
from cytostate._numerics.blocks import Array
from cytostate._numerics.moments import TARGET_SUM, normalize_total
from cytostate._results.projection import Query
from cytostate._results.serialization import deserialize_dataclass


def build_stored_model(
    genes: Array,
    normalization: Normalization,
    count_fractions: Array,
    kernel: AffinityKernel,
    embedding: SmoothedEmbedding,
) -> dict[str, Any]:
    """Build ``uns[key]["model"]``. `count_fractions` is each gene's mean fraction of the library size, for counts."""
    return {"genes": genes, "count_shares": count_fractions, "kernel": kernel, **vars(normalization), **vars(embedding)}


def embed_smoothed(query: Query, model: Mapping[str, Any]) -> Array:
    """Return the `X_magic` coordinates of the query's cells, each smoothed independently against the training cells."""
    from_counts = model["scale"] == "counts"
    matrix, columns = query.read("counts" if from_counts else "finite", np.asarray(model["genes"]).astype(object))
    rows = matrix.rows
    if from_counts:
        target_sum = TARGET_SUM * (1 - float(model["count_shares"][columns < 0].sum()))
        rows = rows.apply(normalize_total, target_sum, "sqrt")
    else:
        rows = convert_to_normalization(matrix, columns, Normalization.from_model(model), query.input_scale)
    return project_cells(
        rows,
        columns,
        deserialize_dataclass(SmoothedEmbedding, model),
        deserialize_dataclass(AffinityKernel, model["kernel"]),
        matrix.threads,
    )
