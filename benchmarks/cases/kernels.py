"""Internal kernels against the libraries that could replace them, on one thread."""

import numpy as np
from scipy import sparse
from sklearn.neighbors import NearestNeighbors
from threadpoolctl import threadpool_limits

from benchmarks.harness import Benchmark, case
from cytostate._numerics.blocks import as_block
from cytostate._numerics.neighbors import find_nearest_neighbors
from cytostate._numerics.sparse_matmul import multiply_block, multiply_transposed_block


@case
def sparse_matmul():
    rng = np.random.default_rng(0)
    block = as_block(sparse.random_array((50_000, 2000), density=0.1, dtype=np.float32, rng=rng))
    basis = rng.standard_normal((2000, 64), dtype=np.float32)
    return Benchmark(
        "sparse x dense kernel",
        "X'(X V), 50,000 x 2,000 at 10% density, 64 columns",
        lambda: multiply_transposed_block(block, multiply_block(block, basis)),
        "SciPy",
        lambda: block.T @ (block @ basis),
        metric="norm",
        quality=lambda product: float(np.linalg.norm(product)),
    )


@case
def nearest_neighbors():
    points = (np.random.default_rng(0).normal(size=(100_000, 50)) / np.sqrt(np.arange(1, 51))).astype(np.float32)
    queries = points[:5000]
    single_threaded = threadpool_limits.wrap(limits=1)
    return Benchmark(
        "exact kNN kernel",
        "5,000 queries among 100,000 x 50, k = 15",
        single_threaded(lambda: find_nearest_neighbors(points, 15, queries=queries)[1]),
        "scikit-learn",
        single_threaded(lambda: NearestNeighbors(n_neighbors=15).fit(points).kneighbors(queries)[0]),
        metric="mean distance",
        quality=lambda distances: float(distances.mean()),
    )
