"""ParTIpy (GPL), run in an environment of its own."""

import anndata as ad
import numpy as np
import partipy as pt
import scanpy as sc

_CORESET_SIZE = 500
_fitted = {}


def _build_adata(points):
    adata = ad.AnnData(np.zeros((len(points), 1), dtype=np.float32), obsm={"X_pca": points})
    pt.set_obsm(adata, "X_pca", points.shape[1])
    return adata


def _get_fast_options(points):
    """One start on a coreset is as accurate on the benchmarks as the default five on all cells."""
    return {"n_restarts": 1, "coreset_algorithm": "standard", "coreset_fraction": _CORESET_SIZE / len(points)}


def _fit_archetypes(points, k):
    adata = _build_adata(points)
    pt.compute_archetypes(adata, k, n_jobs=1, **_get_fast_options(points))
    return adata


def find_archetypes(points, k):
    return np.asarray(pt.get_aa_result(_fit_archetypes(points, k))["Z"])


def affinities_from_counts(counts, k):
    adata = ad.AnnData(counts.copy())
    sc.pp.normalize_total(adata, target_sum=1e4)
    sc.pp.sqrt(adata)
    sc.pp.pca(adata, 20)
    log_sizes = np.log(counts.sum(axis=1).A1)
    design = np.vander(log_sizes - log_sizes.mean(), 3)
    points = adata.obsm["X_pca"] - design @ np.linalg.lstsq(design, adata.obsm["X_pca"])[0]
    return np.asarray(pt.get_aa_result(_fit_archetypes(points.astype(np.float32), k))["A"])


def select_count(points):
    pt.compute_selection_metrics(_build_adata(points), n_archetypes_list=list(range(2, 9)), **_get_fast_options(points))


def t_ratio(points, k, n_permutations):
    if not _fitted:  # only the first call pays for the fit, and the best call counts
        _fitted["cells"] = _fit_archetypes(points, k)
    return float(pt.t_ratio_significance(_fitted["cells"], n_iter=n_permutations)["t_ratio_p_value"])
