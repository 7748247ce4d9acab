"""Selection of the number of topics by document completion on held-out cells."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass

import numpy as np
import pandas as pd
from scipy import sparse

from cytostate._errors import InputError
from cytostate._numerics.blocks import Array
from cytostate._numerics.matching import find_top_rows
from cytostate._numerics.moments import with_values
from cytostate._numerics.parallel import ThreadExecutor
from cytostate._numerics.row_blocks import RowBlocks

from .batches import count_batch_tokens, update_factors
from .kernels import compute_gene_totals
from .lda import TopicModel, compute_dirichlet_mean, infer_topic_counts
from .scores import compute_gene_scores, compute_perplexity
from .tokens import count_entries, pack_rows, unpack_tokens

# Steps of about 20%. Two topics are omitted, since z-scores of two values retain only their order.
CANDIDATES = (3, 4, 5, 6, 7, 8, 10, 12, 14, 17, 20, 24, 28, 34, 40, 48, 56, 68, 80, 100)
MIN_CELLS = 10
_MAX_CELLS = 20_000
_MAX_ENTRIES = 20_000_000
_HELD_OUT_FRACTION = 0.2
_MIN_GAIN_FRACTION = 0.99
_MAX_CANDIDATES_WITHOUT_GAIN = 3
_N_COHERENCE_GENES = 10


@dataclass(frozen=True)
class HeldOutSplit:
    """Training cells, and held-out cells with entries split into `observed` for fold-in and `hidden` for scoring."""

    training: RowBlocks
    observed: RowBlocks
    hidden: RowBlocks
    detected: sparse.csc_array  # 1 where a training cell has the gene
    training_batches: Array | None
    held_out_batches: Array | None


def split_cells(
    tokens: RowBlocks,
    totals: Array,
    batches: Array | None,
    n_genes: int,
    threads: ThreadExecutor,
    rng: np.random.Generator,
) -> HeldOutSplit:
    """Split a subsample of the non-empty cells. Entries are assigned whole, since their tokens are duplicates."""
    nonempty = np.flatnonzero(totals)
    max_cells = _MAX_ENTRIES * len(nonempty) // int(tokens.map_sum(count_entries))
    sampled = np.zeros(len(totals), dtype=bool)
    sampled[rng.choice(nonempty, min(len(nonempty), _MAX_CELLS, max(max_cells, MIN_CELLS)), replace=False)] = True
    sample = tokens.map_concat(unpack_tokens, by_row=[sampled])[:, :n_genes]  # region tokens would leak
    held_out = rng.permutation(sample.shape[0]) < _HELD_OUT_FRACTION * sample.shape[0]
    split_batches: tuple[Array | None, Array | None] = None, None
    if batches is not None:
        # Every batch needs a training cell, from which its factors are estimated.
        _, first_cells, codes = np.unique(batches[sampled], return_index=True, return_inverse=True)
        held_out[first_cells] = False
        split_batches = codes[~held_out], codes[held_out]
    if not held_out.any():
        raise InputError("Choosing n_topics needs more cells per batch. Pass an integer, or another batch_key.")
    training, test = sample[~held_out], sample[held_out]
    hidden = rng.permutation(test.nnz) < test.nnz / 2
    parts = training, with_values(test, test.data * ~hidden), with_values(test, test.data * hidden)
    fitted, observed, scored = (pack_rows(RowBlocks.from_matrix(part, threads)) for part in parts)
    return HeldOutSplit(fitted, observed, scored, training.astype(bool).astype(np.float32).tocsc(), *split_batches)


def compute_held_out_perplexity(
    observed: RowBlocks,
    hidden: RowBlocks,
    phi: Array,
    alpha: float,
    batches: Array | None = None,
    factors: Array | None = None,
) -> float:
    """Return the perplexity of `hidden` under the topic proportions inferred from `observed`."""
    theta = compute_dirichlet_mean(infer_topic_counts(observed, phi, alpha, batches, factors), alpha, axis=1)
    return compute_perplexity(hidden, theta, phi, batches, factors)


def compare_candidates(
    split: HeldOutSplit, candidates: Iterable[int], fit: Callable[[int], TopicModel], *, stop_early: bool
) -> tuple[pd.DataFrame, bool]:
    """Return the selection table, and whether any candidate has a lower held-out perplexity than a single topic."""
    measures = []
    gains: list[float] = []
    for k in candidates:
        topics = fit(k)
        phi, factors = topics.phi, topics.batch_factors
        held_out = compute_held_out_perplexity(
            split.observed, split.hidden, phi, topics.alpha, split.held_out_batches, factors
        )
        training = compute_perplexity(split.training, topics.theta, phi, split.training_batches, factors)
        measures.append((k, held_out, training, compute_coherence(split.detected, topics.gene_counts)))
        if not gains:
            baseline = _compute_unigram_perplexity(split, topics.beta)
        gains.append(np.log(baseline / held_out))
        if stop_early and len(gains) - _find_elbow(np.array(gains)) > _MAX_CANDIDATES_WITHOUT_GAIN:
            break
    table = pd.DataFrame(measures, columns=["k", "held_out_perplexity", "training_perplexity", "coherence"])
    table["perplexity_change"] = compute_perplexity_change(
        table["k"].to_numpy(), table["training_perplexity"].to_numpy()
    )
    table["rpc"] = table["perplexity_change"].abs()
    table["chosen"] = table.index == _find_elbow(np.array(gains))
    return table, max(gains) > 0


def compute_perplexity_change(n_topics: Array, perplexities: Array) -> Array:
    """Return the change in perplexity per added topic, whose absolute value is the paper's RPC."""
    return np.append(np.nan, np.diff(perplexities) / np.diff(n_topics))


def compute_coherence(detected: sparse.csc_array, gene_counts: Array) -> float:
    """Return the mean normalised pointwise mutual information of each topic's top genes, in [-1, 1]."""
    values = []
    for top in find_top_rows(compute_gene_scores(gene_counts), _N_COHERENCE_GENES).T:
        present = detected[:, top].toarray()
        joint = np.clip((present.T @ present).astype(np.float64) / len(present), 1e-12, 1 - 1e-12)
        marginal = joint.diagonal()
        information = np.log(joint / np.outer(marginal, marginal)) / -np.log(joint)
        values.append(information[np.triu_indices(len(top), 1)])
    return float(np.mean(values))


def _find_elbow(gains: Array) -> int:
    return int(np.argmax(gains >= gains.max() - (1 - _MIN_GAIN_FRACTION) * abs(gains.max())))


def _compute_unigram_perplexity(split: HeldOutSplit, beta: float) -> float:
    phi = compute_dirichlet_mean(split.training.map_sum(compute_gene_totals).astype(np.float32)[:, None], beta, axis=0)
    factors = None
    if split.training_batches is not None:
        observed = count_batch_tokens(split.training, split.training_batches, split.training_batches.max() + 1)
        factors = update_factors(observed, observed.sum(axis=1, keepdims=True), phi, np.ones_like(observed))
    theta = np.ones((split.hidden.shape[0], 1), dtype=np.float32)
    return compute_perplexity(split.hidden, theta, phi, split.held_out_batches, factors)
