"""scikit-learn's NMF and cNMF, from counts to programs (genes x programs)."""

import importlib
import multiprocessing
import sys
import tempfile
import warnings
from pathlib import Path

import anndata as ad
import numpy as np
from sklearn.decomposition import NMF
from sklearn.preprocessing import StandardScaler, normalize
from threadpoolctl import threadpool_limits

from benchmarks.harness import get_peer_python


def import_peer(requirement, module):
    """Import a peer that is installed without its dependencies, which this environment provides."""
    sys.path.append(str(next(get_peer_python(["--no-deps", requirement]).parents[1].glob("lib/*/site-packages"))))
    return importlib.import_module(module)


def scale_counts(counts):
    """Divide each cell by its total and each gene by its standard deviation, as cNMF does."""
    return StandardScaler(with_mean=False, copy=False).fit_transform(normalize(counts.astype(np.float32), "l1"))


def run_sklearn_nmf(counts, n_components, **options):
    with warnings.catch_warnings(action="ignore"):  # that it has not converged
        return NMF(n_components, random_state=0, **options).fit(scale_counts(counts)).components_.T


def run_cnmf(counts, n_components, n_runs, max_iterations, n_workers):
    with tempfile.TemporaryDirectory() as directory, warnings.catch_warnings(action="ignore"):
        path, adata = str(Path(directory, "counts.h5ad")), ad.AnnData(counts)
        adata.write_h5ad(path)
        model = import_peer("cnmf==1.7.1", "cnmf").cNMF(directory, "benchmark")
        model.prepare(path, [n_components], n_runs, seed=0, num_highvar_genes=adata.n_vars, max_NMF_iter=max_iterations)
        with multiprocessing.get_context("fork").Pool(n_workers, threadpool_limits, (1,)) as pool:
            pool.starmap(model.factorize, [(index, n_workers) for index in range(n_workers)])
        model.combine()
        model.consensus(n_components, 2.0, show_clustering=False, build_ref=False)
        scores = model.load_results(n_components, 2.0)[1]
    return scores.rename(index=str).reindex(adata.var_names, fill_value=0).to_numpy()
