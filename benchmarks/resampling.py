"""Large inputs with the structure of a real data set."""

import anndata as ad
import numpy as np
import pandas as pd
from scipy import sparse
from sklearn.decomposition import TruncatedSVD
from sklearn.neighbors import NearestNeighbors
from sklearn.preprocessing import normalize

N_NEIGHBORS, N_PARENTS, CELLS_PER_CHUNK = 8, 3, 5000


def resample_cells(cells, n_cells, rng):
    """Return `n_cells` distinct cells, each a sum of the binomially thinned counts of three similar real cells."""
    counts = sparse.csr_array(cells.X)
    embedding = TruncatedSVD(20, random_state=0).fit_transform(normalize(counts, "l1").sqrt())
    neighbors = NearestNeighbors(n_neighbors=N_NEIGHBORS).fit(embedding).kneighbors(embedding)[1]

    def thin_random_neighbors(centers):
        parents = counts[neighbors[centers, rng.integers(N_NEIGHBORS, size=len(centers))]]
        parents.data = rng.binomial(parents.data.astype(np.int64), 1 / N_PARENTS).astype(np.float32)
        return parents

    chunks = np.array_split(rng.integers(cells.n_obs, size=n_cells), -(-n_cells // CELLS_PER_CHUNK))
    blocks = [sum(thin_random_neighbors(centers) for _ in range(N_PARENTS)) for centers in chunks]
    obs = pd.DataFrame(index=np.arange(n_cells).astype(str))
    return ad.AnnData(sparse.vstack(blocks, format="csr"), obs=obs, var=cells.var[[]])
