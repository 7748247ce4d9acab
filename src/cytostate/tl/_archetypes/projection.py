"""Projection of new cells onto a stored `tl.aanet` model, without torch."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from cytostate._errors import InputError
from cytostate._methods.archetypes.covariates import CovariateProjection
from cytostate._methods.archetypes.fit import ArchetypeModel, compute_affinities_and_errors
from cytostate._numerics.blocks import Array
from cytostate._numerics.moments import sqrt_normalize_rows
from cytostate._numerics.parallel import ThreadExecutor
from cytostate._results.components import Components
from cytostate._results.projection import Projection, Query
from cytostate._results.serialization import deserialize_dataclass
from cytostate._results.store import Fields, expand_to_all_obs
from cytostate.pp._magic.model import embed_smoothed

from .cell_mask import exclude_empty_cells
from .covariates import (
    LIBRARY_SIZE_COVARIATE,
    build_design,
    compute_library_sizes,
    compute_query_library_sizes,
    find_count_matrix,
    read_library_size_column,
)
from .preprocessing import (
    ExternalEmbedding,
    LogCountPreprocessing,
    MagicPreprocessing,
    MatrixPreprocessing,
    Preprocessing,
    SqrtCountPreprocessing,
    deserialize_preprocessing,
)
from .scanpy_pca import repeat_preprocessing


def project_archetypes(query: Query, result: Components) -> Projection:
    """Embed the cells as the training cells were, remove their covariates, and compute their affinities."""
    model = result.model
    space, simplex = (
        deserialize_dataclass(CovariateProjection, model["space"]),
        deserialize_dataclass(ArchetypeModel, model["simplex"]),
    )
    embedding, totals, has_counts = _embed_query(query, result, len(space.origin))
    library_size_term = next(
        (term for term in model["covariates"].values() if term["kind"] == LIBRARY_SIZE_COVARIATE), None
    )
    if library_size_term is not None and totals is None:
        totals = _find_query_library_sizes(query, library_size_term)
    design = build_design(query.container, query.mask, model["covariates"], totals)
    if has_counts is None and totals is not None:
        has_counts = totals > 0
    if has_counts is not None and not has_counts.all():
        if not has_counts.any():
            raise InputError("No selected cell has counts in the model's genes. Check layer, use_raw and mask_obs.")
        query.mask = exclude_empty_cells(query.container, query.mask, has_counts)
        embedding, design = embedding[has_counts], design[has_counts]
    points = space.transform_embedding(embedding, design)
    affinities, errors = compute_affinities_and_errors(simplex, points, ThreadExecutor(query.n_jobs))
    # Out-of-distribution cells can differ mainly in the directions that the fit omits.
    errors = np.hypot(errors, space.compute_distances(embedding, design) / simplex.scale)
    extra = Fields(
        obs={query.key: replace(result, weights=affinities, mask=query.mask).assign_labels()},
        obsm={f"{query.key}_pca": expand_to_all_obs(points, query.mask)},
    )
    return Projection(affinities, errors, "distance from the simplex, over the spread of the training cells", extra)


def _embed_query(query: Query, result: Components, n_dims: int) -> tuple[Array, Array | None, Array | None]:
    """Return the model's input embedding and, if it reads them, the library sizes and a mask of the non-empty cells."""
    preprocessing = deserialize_preprocessing(result.model["recipe"])
    if query.use_rep not in (None, "X") or isinstance(preprocessing, ExternalEmbedding):
        return _read_query_embedding(query, preprocessing, n_dims), None, None
    if isinstance(preprocessing, MagicPreprocessing):
        return embed_smoothed(query, preprocessing.magic), None, None
    if isinstance(preprocessing, MatrixPreprocessing):
        matrix, columns = query.read("finite", result.genes, layout="csr")
        rows = repeat_preprocessing(query, matrix, columns, preprocessing)
        return preprocessing.basis.embed_rows(rows, columns), None, None
    genes = preprocessing.genes if isinstance(preprocessing, LogCountPreprocessing) else result.genes
    counts, columns = query.read("counts", genes, layout="csr")
    totals = compute_query_library_sizes(
        counts, query.find_genes(preprocessing.count_genes, counts), preprocessing.count_shares
    )
    if isinstance(preprocessing, LogCountPreprocessing):
        embedding = preprocessing.pca.embed_counts(counts.rows, totals, columns)
    else:
        embedding = preprocessing.basis.embed_rows(sqrt_normalize_rows(counts.rows, totals), columns)
    has_counts = (
        compute_query_library_sizes(counts, query.find_genes(result.genes, counts), np.ones(len(result.genes))) > 0
    )
    return embedding, totals if counts.scale == "counts" else None, has_counts


def _read_query_embedding(query: Query, preprocessing: Preprocessing, n_dims: int) -> Array:
    if isinstance(preprocessing, LogCountPreprocessing | SqrtCountPreprocessing):
        raise InputError("This model computes its embedding from raw counts. Omit use_rep.")
    if query.use_rep is None:
        assert isinstance(preprocessing, ExternalEmbedding)
        raise InputError(
            f"The model was fitted on .obsm[{preprocessing.name!r}], which it cannot compute from genes. "
            "Embed the new cells in the same space, and pass their key of .obsm as use_rep."
        )
    embedding = query.container.get_embedding(query.use_rep, query.mask)
    if embedding.shape[1] != n_dims:
        raise InputError(
            f".obsm[{query.use_rep!r}] has {embedding.shape[1]} dimensions, but the model's embedding has {n_dims}. "
            "Pass the new cells in the same space as the training cells."
        )
    query.report = {"input": f".obsm[{query.use_rep!r}]"}
    return embedding


def _find_query_library_sizes(query: Query, term: Mapping[str, Any]) -> Array | None:
    """Return the library sizes, from the same source as in training where possible."""
    genes, recorded = np.asarray(term["genes"]).astype(object), read_library_size_column(query.container, query.mask)
    if len(genes) == 0 and recorded is not None:
        return recorded
    read_options = {"gene_symbols": query.gene_symbols, "n_jobs": query.n_jobs}
    selection = {"layer": query.layer, "use_raw": query.use_raw, "input_scale": query.input_scale}
    counts = find_count_matrix(query.container, query.mask, **selection, **read_options)
    if counts is None and (query.layer is not None or query.use_raw):
        counts = find_count_matrix(query.container, query.mask, **read_options)
    if counts is None:
        return recorded
    return (
        compute_query_library_sizes(counts, query.find_genes(genes, counts), term["shares"])
        if len(genes)
        else compute_library_sizes(counts).totals
    )
