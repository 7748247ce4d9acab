"""A component result as tables."""

import numpy as np
import pandas as pd

from cytostate._api import public_function
from cytostate._data.container import Container, Data
from cytostate._numerics.matching import find_top_rows
from cytostate._results.components import read_components, require_genes
from cytostate._results.store import expand_to_all_obs
from cytostate._validation import check_count


@public_function
def weights(data: Data, key: str, *, mod: str | None = None) -> pd.DataFrame:
    """Return the weight of each component in each observation.

    Parameters
    ----------
    key
        The name of a component result, such as `"aanet"`, `"xdec"`, `"titan"` or `"gmdf"`.

    Returns
    -------
    Observations x components. Observations that the fit left out have NaN.

    Examples
    --------
    >>> import cytostate as cs
    >>> cells = cs.datasets.pbmc()
    >>> cs.tl.titan(cells, 6)
    >>> cs.get.weights(cells, "titan").shape
    (700, 6)
    """
    container = Container(data, mod)
    result = read_components(container, key)
    values = expand_to_all_obs(result.weights, result.mask)
    return pd.DataFrame(values, index=container.adata.obs_names, columns=list(result.names), copy=True)


@public_function
def loadings(data: Data, key: str, *, scores: bool = False, mod: str | None = None) -> pd.DataFrame:
    """Return the loading of each model gene in each component.

    Parameters
    ----------
    scores
        Return the scores by which genes are ranked, in place of the loadings.

    Returns
    -------
    Genes x components: archetype expression, cell-type profiles, topic-gene probabilities or programs. The genes
    are those of the model, even if `data` was subset since.

    Examples
    --------
    >>> import cytostate as cs
    >>> cells = cs.datasets.pbmc()
    >>> cs.tl.titan(cells, 6)
    >>> cs.get.loadings(cells, "titan").shape
    (765, 6)
    """
    result = require_genes(read_components(Container(data, mod), key), key)
    values = result.scores if scores else result.loadings
    return pd.DataFrame(values, index=pd.Index(result.genes), columns=list(result.names), copy=True)


@public_function
def top_genes(
    data: Data, key: str, n: int = 50, *, gene_symbols: str | None = None, mod: str | None = None
) -> pd.DataFrame:
    """Return the top-ranked marker genes of each component.

    Parameters
    ----------
    n
        The number of genes for each component; all, if the model has fewer.
    gene_symbols
        The column of `.var` whose names are returned, in place of `.var_names`.

    Returns
    -------
    Gene names, as ranks (from 1) x components. Ranks beyond the genes of a small program are missing.

    Examples
    --------
    >>> import cytostate as cs
    >>> cells = cs.datasets.pbmc()
    >>> cs.tl.titan(cells, 6)
    >>> cs.get.top_genes(cells, "titan", 10).shape
    (10, 6)
    """
    container = Container(data, mod)
    result = require_genes(read_components(container, key), key)
    rows = find_top_rows(result.scores, check_count("n", n))
    top = container.get_symbols(result.genes, gene_symbols)[rows]
    top[np.take_along_axis(result.scores, rows, axis=0) == 0] = None
    return pd.DataFrame(top, index=pd.Index(np.arange(1, len(top) + 1), name="rank"), columns=list(result.names))
