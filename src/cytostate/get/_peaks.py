"""The peaks of each component, as a BED table."""

import numpy as np
import pandas as pd

from cytostate._api import public_function
from cytostate._data.container import Container, Data
from cytostate._domain.peaks import parse_peak_intervals
from cytostate._numerics.matching import find_top_rows
from cytostate._results.components import read_components, require_genes
from cytostate._validation import check_count

_MAX_BED_SCORE = 1000


@public_function
def top_peaks(data: Data, key: str, n: int = 500, *, mod: str | None = None) -> pd.DataFrame:
    r"""Return the top-ranked peaks of each component, for a genome browser, a motif search or GREAT.

    Save the table with ``table.to_csv("topics.bed", sep="\t", header=False, index=False)``.

    Parameters
    ----------
    n
        The number of peaks for each component; all, if the model has fewer.

    Returns
    -------
    The five columns of BED, indexed by peak: `chrom`, `start` and `end` as they stand in the peak's name, the
    component as `name`, and a `score` from 0 to 1,000, which the component's best peak has. Best peaks come first.

    Examples
    --------
    >>> import cytostate as cs
    >>> atac = cs.datasets.planted_topics(200, 3, n_genes=300, depth=50)
    >>> atac.var_names = [f"chr1:{1000 * i}-{1000 * i + 500}" for i in range(300)]
    >>> cs.tl.titan(atac, 3, transform="binary")
    >>> cs.get.top_peaks(atac, "titan", 10).shape
    (30, 5)
    """
    result = require_genes(read_components(Container(data, mod), key), key)
    top = find_top_rows(result.scores, check_count("n", n))
    scores = np.maximum(np.take_along_axis(result.scores, top, axis=0), 0)
    names = result.genes[top.T.ravel()]
    table = parse_peak_intervals(names).set_axis(pd.Index(names, name="peak"))
    table["name"] = pd.Categorical.from_codes(np.arange(top.shape[1]).repeat(len(top)), list(result.names))
    table["score"] = np.rint(_MAX_BED_SCORE * scores / np.where(scores[0] > 0, scores[0], 1)).T.ravel().astype(np.int64)
    return table
