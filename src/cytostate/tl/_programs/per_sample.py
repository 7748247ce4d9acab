"""Work on each sample separately: the scheduling, and topic fits that share their preprocessing."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from itertools import groupby
from typing import Any, TypeVar

import numpy as np
from anndata import AnnData

from cytostate._data.container import Container
from cytostate._data.matrix import InputScale, Matrix
from cytostate._methods.topics.initialization import TopicInitializer
from cytostate._methods.topics.lda import fit_topics
from cytostate._methods.topics.scores import compute_cell_scores
from cytostate._methods.topics.tokens import pack_rows
from cytostate._numerics.blocks import Array
from cytostate._numerics.parallel import ThreadExecutor
from cytostate._numerics.row_blocks import RowBlocks
from cytostate.tl._topics.corpus import read_corpus

T = TypeVar("T")

_MAX_CONCURRENT_ROWS = 30_000  # bounds the memory per thread; a larger group has enough blocks for many threads
_ALPHA_SUM, _BETA = 50, 0.1  # the default priors of `titan`


def map_row_groups(
    matrix: Matrix, groups: Sequence[Array], function: Callable[..., T], *by_group: Sequence[Any]
) -> Iterator[T]:
    """Yield ``function(rows, *by_group)`` for each group of row indices, in order, with its rows in memory.

    Small groups run concurrently, on one thread each. A large group runs alone, and its `rows` have all threads.
    """
    starts = [rows.start for rows in matrix.rows.slices]

    def call_on_group(threads: ThreadExecutor, indices: Array, *arguments: Any) -> T:
        rows, blocks = matrix.rows, np.unique(np.searchsorted(starts, indices, side="right") - 1)
        rows = replace(rows, slices=[rows.slices[i] for i in blocks], handles=[rows.handles[i] for i in blocks])
        if rows.executor is matrix.threads:  # a nested call on the same pool could deadlock
            rows = replace(rows, executor=threads)
        return function(RowBlocks.from_matrix(rows.take(indices), threads), *arguments)

    serial = ThreadExecutor(1)
    for is_large, tasks in groupby(
        zip(groups, *by_group, strict=True), lambda task: len(task[0]) > _MAX_CONCURRENT_ROWS
    ):
        outer, inner = (serial, matrix.threads) if is_large else (matrix.threads, serial)
        yield from outer.run(call_on_group, [(inner, *task) for task in tasks])


def fit_topic_scores(
    adata: AnnData,
    counts: Sequence[int],
    streams: Sequence[np.random.Generator],
    *,
    n_top_genes: int,
    n_passes: int,
    input_scale: InputScale,
    n_jobs: int,
) -> list[Array]:
    """Return the weights of `titan` for each number of topics in `counts`, from one tokenization and SVD."""
    options: dict[str, Any] = {"layer": None, "use_raw": False, "mask_obs": None, "mask_var": None}
    corpus = read_corpus(
        Container(adata, None), "clr", "gene", n_top_genes, None, input_scale=input_scale, n_jobs=n_jobs, **options
    )
    tokens = pack_rows(corpus.tokens)
    initializer = TopicInitializer(tokens)
    models = (
        fit_topics(tokens, count, _ALPHA_SUM / count, _BETA, n_passes, stream, initializer=initializer)
        for count, stream in zip(counts, streams, strict=True)
    )
    return [compute_cell_scores(model.cell_counts) for model in models]
