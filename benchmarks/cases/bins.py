"""Spot deconvolution at Visium HD depth, and region assignment."""

import math

import anndata as ad
import numpy as np
import pandas as pd
import shapely
from scipy import ndimage, sparse

import cytostate as cs
from benchmarks.harness import Benchmark, IsolatedPeer, case, get_reference_path

N_GENES = 2000


def simulate_bins(cells, labels, side, patch_size, library_size=100, seed=0):
    """Return a grid of bins with a platform effect, and the true fractions (n_bins, n_types).

    Each bin draws its counts from up to three real cells, whose types follow smooth fields of scale `patch_size`.
    """
    rng, n_types, n_bins = np.random.default_rng(seed), labels.max() + 1, side * side
    fields = np.empty((n_bins, n_types), dtype=np.float32)
    for column in fields.T:
        column[:] = ndimage.gaussian_filter(rng.standard_normal((side, side)), patch_size, mode="wrap").ravel()
    cumulative = np.exp(3 * fields / fields.std()).cumsum(axis=1)
    types = np.column_stack([(cumulative < rng.random((n_bins, 1)) * cumulative[:, -1:]).sum(axis=1) for _ in range(3)])
    order, sizes = np.argsort(labels, kind="stable"), np.bincount(labels)
    sources = order[(np.cumsum(sizes) - sizes)[types] + rng.integers(sizes[types])]
    rates = sparse.csr_array(cells.multiply(rng.lognormal(0, 1, cells.shape[1])))
    # A pool of 4,096 molecules for each cell makes sampling a table look-up.
    pools = np.array([rng.choice(row.indices, 4096, p=row.data / row.data.sum()) for row in sparse.csr_matrix(rates)])
    blocks = []
    for part in np.array_split(sources, -(-n_bins // 50_000)):
        rows = np.repeat(np.arange(len(part)), rng.poisson(library_size, len(part)))
        genes = pools[part[rows, rng.integers(3, size=len(rows))], rng.integers(4096, size=len(rows))]
        entries = np.ones(len(rows), np.float32), (rows.astype(np.int32), genes.astype(np.int32))
        blocks.append(sparse.csr_matrix(entries, (len(part), cells.shape[1])))
    coordinates = np.indices((side, side), dtype=float).reshape(2, -1).T
    truth = np.eye(n_types, dtype=np.float32)[types].mean(axis=1)
    return ad.AnnData(sparse.vstack(blocks, format="csr"), obsm={"spatial": coordinates}), truth


def load_labelled_cells(name, column, n_types=None):
    """Return the counts of the most expressed genes, and type codes; `n_types` splits the types by k-means."""
    adata = ad.read_h5ad(get_reference_path(f"data/{name}.h5ad"))
    adata = adata[adata.obs[column].map(adata.obs[column].value_counts()).astype(int) > 60]
    counts = sparse.csr_matrix(adata.X)[:, np.sort(np.argsort(-np.ravel(adata.X.sum(axis=0)))[:N_GENES])]
    if n_types is None:
        return counts, pd.factorize(adata.obs[column])[0]
    from sklearn.cluster import KMeans
    from sklearn.decomposition import PCA
    from sklearn.preprocessing import normalize

    scores = PCA(30, random_state=0).fit_transform(np.sqrt(normalize(counts, "l1").toarray()))
    return counts, KMeans(n_types, n_init=1, random_state=0).fit_predict(scores)


def build_bins_benchmark(name, column, side, patch_size, peer_smoothing, n_types=None):
    counts, labels = load_labelled_cells(name, column, n_types)
    is_reference = pd.Series(labels).groupby(labels).cumcount().to_numpy() % 2 == 0
    is_source = ~is_reference | (np.bincount(labels)[labels] == 1)
    bins, truth = simulate_bins(counts[is_source], labels[is_source], side, patch_size)
    reference = ad.AnnData(counts[is_reference], obs=pd.DataFrame({"type": labels[is_reference]}).rename(index=str))
    peer_arguments = bins.X, reference.X, labels[is_reference], bins.obsm["spatial"], peer_smoothing

    def run_cytostate():
        cs.tl.map_spots(bins, reference, "type")
        return bins.obsm["X_type"]

    return Benchmark(
        "tl.map_spots",
        f"{side * side:,} bins of 100 counts, {labels.max() + 1} types of {name}, patch scale {patch_size}",
        run_cytostate,
        "FlashDeconv 0.2.0, tuned",
        IsolatedPeer(["flashdeconv==0.2.0"], "flashdeconv_peer", "deconvolve_spots", peer_arguments),
        metric="RMSE",
        quality=lambda fractions: np.sqrt(np.mean((fractions - truth) ** 2)),
    )


@case.sized(10_000, 250_000)
def blood_bins(n_bins):
    return build_bins_benchmark("pbmc3k", "cell_type", math.isqrt(n_bins), 4, peer_smoothing=100)


@case.sized(10_000, 250_000)
def tumour_bins(n_bins):
    return build_bins_benchmark("tnbc_wu2021_cid4465", "celltype_major", math.isqrt(n_bins), 2, peer_smoothing=10)


@case
def million_bins():
    return build_bins_benchmark("pbmc3k", "cell_type", 1000, 4, peer_smoothing=100, n_types=40)


@case
def assign_regions():
    rng = np.random.default_rng(0)
    points = rng.uniform(0, 10_000, (1_000_000, 2))
    cells = ad.AnnData(obs=pd.DataFrame(index=np.arange(len(points)).astype(str)), obsm={"spatial": points})
    discs = shapely.buffer(shapely.points(rng.uniform(0, 10_000, (60, 2))), rng.uniform(100, 900, 60), quad_segs=100)
    polygons = shapely.difference(discs, shapely.buffer(shapely.centroid(discs), 50))
    features = [{"geometry": polygon, "properties": {"name": str(i % 5)}} for i, polygon in enumerate(polygons)]

    def run_cytostate():
        cs.tl.assign_regions(cells, features)
        return cells.obs["roi"].to_numpy(dtype=str)

    def run_shapely():
        geometries, labels = shapely.points(points), np.full(len(points), "outside")
        tree = shapely.STRtree(geometries)
        for i in np.argsort(-shapely.area(polygons)):
            labels[tree.query(polygons[i], "contains")] = str(i % 5)
        return labels

    expected = run_shapely()
    return Benchmark(
        "tl.assign_regions",
        "1M cells, 60 overlapping polygons with holes",
        run_cytostate,
        "shapely's STRtree, labels only",
        run_shapely,
        metric="labels equal to shapely's",
        quality=lambda labels: np.mean(labels == expected),
    )
