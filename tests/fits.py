"""One small fit of each component method, cached and returned as copies."""

from functools import cache

import numpy as np

import cytostate as cs

METHODS = ["aanet", "xdec", "titan", "gmdf"]


def fit_method(method, data, **arguments):
    if method == "gmdf":
        cs.tl.gmdf(data, "half", n_shared=4, n_specific=1, n_runs=5, n_top_genes=300, **arguments)
    elif method == "xdec":
        cs.tl.xdec(data, 4, n_starts=2, **arguments)
    elif method == "aanet":
        cs.tl.aanet(data, 4, model="linear", **arguments)
    else:
        cs.tl.titan(data, 6, **arguments)


@cache
def _load_cells():
    cells = cs.datasets.pbmc()
    rng = np.random.default_rng(0)
    cells.obs["half"] = rng.choice(["T/NK", "$b$"], cells.n_obs)
    cells.obs["pool"] = cells.obs["cell_type"].astype(str) + rng.integers(8, size=cells.n_obs).astype(str)
    cells.obsm["spatial"] = 50 * cells.obsm["X_umap"]
    return cells


def make_unfitted_data(method):
    """Return PBMC counts; for xdec, pseudobulk samples of them."""
    cells = _load_cells().copy()
    if method != "xdec":
        return cells
    pools = cs.pp.pseudobulk(cells, "pool")
    pools.obs["half"] = np.resize(["T/NK", "$b$"], pools.n_obs)
    pools.obsm["spatial"] = np.random.default_rng(0).random((pools.n_obs, 2))
    return pools


@cache
def _fit_cached(method, masked):
    data = make_unfitted_data(method)
    fit_method(method, data, mask_obs=np.arange(data.n_obs) % 10 > 0 if masked else None)
    return data


def get_fitted_data(method, masked=False):
    """Return a fitted copy. With `masked`, every tenth observation is excluded by `mask_obs`."""
    return _fit_cached(method, masked).copy()
