"""Simulated counts from a topic model."""

import numpy as np
import pandas as pd
from anndata import AnnData
from scipy import sparse

from cytostate._api import public_function
from cytostate._numerics.blocks import compute_block_slices
from cytostate._validation import check_count

_PROGRAM_FRACTION = 0.4  # of a topic's molecules; the rest follow a background that all topics share
_CONCENTRATION = 0.15


@public_function
def planted_topics(
    n_cells: int = 2000,
    n_topics: int = 10,
    *,
    n_genes: int = 3000,
    depth: int = 1000,
    rng: int | np.random.Generator | None = 0,
) -> AnnData:
    """Simulate counts of cells that each mix a few known topics.

    A topic is a shared background with a program of its own genes on top: up to 100, and in no other program. Each
    cell's usage is drawn from a Dirichlet distribution with concentration 0.15, and its counts are Poisson.

    Parameters
    ----------
    n_cells
        The number of cells.
    n_topics
        The number of topics.
    n_genes
        The number of genes.
    depth
        The median library size.
    rng
        A seed or a NumPy generator.

    Returns
    -------
    Sparse counts in `.X`, the usage in `.obsm["true_weights"]` (rows sum to 1), each topic's distribution over the
    genes in `.varm["true_loadings"]`, and the genes of its program in `.varm["true_genes"]`.

    Examples
    --------
    >>> import cytostate as cs
    >>> cs.datasets.planted_topics(200, 4, n_genes=300).obsm["true_weights"].shape
    (200, 4)
    """
    check_count("n_cells", n_cells)
    check_count("depth", depth)
    check_count(
        "n_topics", n_topics, maximum=check_count("n_genes", n_genes), reason="each topic needs a gene of its own"
    )
    rng = np.random.default_rng(rng)
    program_size = min(100, n_genes // n_topics)
    members = rng.permutation(n_genes)[:, None] // program_size == np.arange(n_topics)
    background, programs = rng.lognormal(0, 1.5, (n_genes, 1)), members * rng.lognormal(0, 0.7, (n_genes, 1))
    loadings = (1 - _PROGRAM_FRACTION) * background / background.sum() + _PROGRAM_FRACTION * programs / programs.sum(
        axis=0
    )
    usage = rng.dirichlet(np.full(n_topics, _CONCENTRATION), n_cells)
    molecules = usage * rng.lognormal(np.log(depth), 0.3, (n_cells, 1))
    blocks = [
        sparse.csr_matrix(rng.poisson(molecules[rows] @ loadings.T), dtype=np.float32)
        for rows in compute_block_slices(n_cells, n_genes)
    ]
    return AnnData(
        sparse.vstack(blocks, format="csr"),
        obs=pd.DataFrame(index=[f"cell_{i}" for i in range(n_cells)]),
        var=pd.DataFrame(index=[f"gene_{i}" for i in range(n_genes)]),
        obsm={"true_weights": usage.astype(np.float32)},
        varm={"true_loadings": loadings.astype(np.float32), "true_genes": members},
    )
