"""Projection of new cells onto a stored topic model."""

from dataclasses import replace
from typing import Literal

import numpy as np
import pandas as pd

from cytostate._data.container import Groups
from cytostate._errors import InputError
from cytostate._messages import format_items, warn_user
from cytostate._methods.topics.lda import compute_dirichlet_mean, fit_new_batch_factors, infer_topic_counts
from cytostate._methods.topics.scores import compute_cell_log_likelihoods, compute_cell_scores
from cytostate._methods.topics.tokenize import Tokenizer, tokenize_counts
from cytostate._methods.topics.tokens import get_cell_totals, pack_rows
from cytostate._numerics.matching import find_top_rows
from cytostate._numerics.moments import compute_column_moments, normalize_total
from cytostate._numerics.signatures import build_control_weights
from cytostate._numerics.sparse_matmul import multiply_block
from cytostate._results.components import Components
from cytostate._results.keys import get_batch_factors_key, get_theta_key
from cytostate._results.projection import Projection, Query
from cytostate._results.serialization import deserialize_dataclass
from cytostate._results.store import Fields, expand_to_all_obs
from cytostate._validation import check_choice

from .corpus import expand_factors, warn_of_empty_cells

_MODULE_GENES = 50
_MODULE_BINS = 24


def project_topics(
    query: Query,
    result: Components,
    *,
    method: Literal["fold_in", "module_score"] = "fold_in",
    batch_key: str | None = None,
) -> Projection:
    """Infer topic proportions with the topics fixed or, as in the paper, compute module scores of their top genes."""
    check_choice("method", method, ("fold_in", "module_score"))
    if batch_key is not None and (method != "fold_in" or "batches" not in result.model):
        raise InputError("batch_key needs method='fold_in' and a model that tl.titan fitted with batch_key.")
    return (
        _project_by_fold_in(query, result, batch_key) if method == "fold_in" else _compute_module_scores(query, result)
    )


def _project_by_fold_in(query: Query, result: Components, batch_key: str | None) -> Projection:
    tokenizer = deserialize_dataclass(
        Tokenizer, {"library_size": None, "is_normalized": False, **result.model["tokenizer"]}
    )
    matrix, columns = query.read(
        "nonnegative" if tokenizer.transform == "binary" else "counts", result.genes, layout="csr"
    )
    is_matched = columns >= 0
    tokenizer = replace(tokenizer, gene_means=tokenizer.gene_means[is_matched])
    rows = matrix.rows
    if tokenizer.library_size is not None and (tokenizer.is_normalized or matrix.scale == "normalized"):
        rows = rows.apply(normalize_total, tokenizer.library_size)
    tokens = pack_rows(tokenize_counts(rows, columns[is_matched], tokenizer))
    phi, alpha = compute_dirichlet_mean(result.loadings[is_matched], 0, axis=0), float(result.model["alpha"])
    totals, fields, batches, factors = tokens.map_concat(get_cell_totals), Fields(), None, None
    warn_of_empty_cells(query.container, query.mask, totals)
    if "batches" in result.model:
        stored = result.model["batches"]
        groups = _read_query_batches(query, stored["key"], batch_key)
        batches, levels = groups.codes, pd.Index(np.asarray(stored["levels"]).tolist()).get_indexer(groups.labels)
        factors = np.asarray(stored["factors"])[levels][:, is_matched]
        if (is_new := levels < 0).any():
            factors[is_new] = fit_new_batch_factors(tokens, phi, alpha, batches)[is_new]
        var_indices = query.container.find_genes(query.get_model_identifiers(result.genes), query.gene_symbols)[
            is_matched
        ]
        fields.varm[get_batch_factors_key(query.key)] = expand_factors(
            factors, var_indices, query.container.adata.n_vars
        )
        fields.uns["batches"] = groups.labels
    counts = infer_topic_counts(tokens, phi, alpha, batches, factors)
    theta = compute_dirichlet_mean(counts, alpha, axis=1)
    log_likelihoods = compute_cell_log_likelihoods(tokens, theta, phi, batches, factors)
    # A cell without tokens gets the perplexity of the uniform distribution.
    perplexities = np.where(totals > 0, np.exp(-log_likelihoods / np.maximum(totals, 1)), len(phi))
    fields.obsm[get_theta_key(query.key)] = expand_to_all_obs(theta, query.mask)
    return Projection(compute_cell_scores(counts), perplexities, "perplexity", fields)


def _read_query_batches(query: Query, training_key: str, batch_key: str | None) -> Groups:
    if batch_key is None and query.container.has_column(training_key):
        batch_key = training_key
    if batch_key is None:
        warn_user(
            f"The model was fitted with batch_key={training_key!r}, which is not in .obs, so all cells are treated as "
            "one new batch. Pass batch_key to name the column of their batches."
        )
    return query.container.get_groups(batch_key, query.mask)


def _compute_module_scores(query: Query, result: Components) -> Projection:
    matrix, columns = query.read("linear_or_log", result.genes, layout="csr")
    modules = [top[top >= 0] for top in columns[find_top_rows(result.scores, _MODULE_GENES)].T]
    if unmatched := [name for name, genes in zip(result.names, modules, strict=True) if len(genes) == 0]:
        raise InputError(f"The data have none of the top genes of {format_items(unmatched)}. Use method='fold_in'.")
    rows = matrix.rows if matrix.scale == "log" else matrix.rows.apply(normalize_total, 1e4, "log1p")
    weights = build_control_weights(modules, compute_column_moments(rows).mean, _MODULE_BINS)
    scores = rows.map_concat(multiply_block, weights.astype(np.float32))
    # Modules differ in baseline and scale, so their scores are not comparable within a cell.
    kind = Fields(uns={"weights_kind": "module"})
    return Projection(scores, None, "none: a module score fits no model", kind)
