"""Topics beside scikit-learn's KL-NMF, topica and tomotopy, with the same tokens and threads; CLR beside muon."""

import os
import warnings
from dataclasses import replace
from types import SimpleNamespace

import anndata as ad
import numpy as np
from scipy import sparse
from sklearn.decomposition import NMF
from sklearn.metrics import adjusted_rand_score

import cytostate as cs
from benchmarks.harness import Benchmark, IsolatedPeer, case, get_reference_path
from cytostate._methods.topics.selection import compute_held_out_perplexity
from cytostate._methods.topics.tokens import pack_rows
from cytostate._numerics.matching import match_columns
from cytostate._numerics.moments import with_values
from cytostate._numerics.row_blocks import RowBlocks

SWEEPS = 100
CVB0_ITERATIONS = 29
THREADS = len(os.sched_getaffinity(0))
cs.settings.progress = False


def load_pbmc_tokens():
    """Training cells, and the observed and hidden halves of held-out cells."""
    stored = np.load(get_reference_path("expected/titan/bench_pbmc.npz"))
    parts = []
    for name in ("train", "test_observed", "test_hidden"):
        data, indices, indptr = (stored[f"{name}_{part}"].astype(np.int32) for part in ("data", "indices", "indptr"))
        shape = len(indptr) - 1, int(stored["n_genes"])
        parts.append(sparse.csr_array((data.astype(np.float32), indices, indptr), shape=shape))
    return parts


def compute_clr_tokens(counts):
    """Gene selection and tokens as a user of scanpy would make them."""
    import scanpy as sc

    hvg_table = sc.pp.highly_variable_genes(counts, flavor="seurat_v3", n_top_genes=5000, inplace=False)
    tokens = sparse.csr_array(counts.X)[:, np.flatnonzero(hvg_table["highly_variable"])]
    tokens.data = np.rint(10 * np.log1p(tokens.data / np.exp(tokens.log1p().mean(axis=0))[tokens.indices]))
    return tokens


def to_documents(tokens):
    words = np.arange(tokens.shape[1]).astype(str).astype(object)
    rows = zip(np.split(tokens.indices, tokens.indptr[1:-1]), np.split(tokens.data, tokens.indptr[1:-1]), strict=True)
    return [words[genes].repeat(counts.astype(int)).tolist() for genes, counts in rows]


def fit_tomotopy(texts, k, alpha, sweeps=SWEEPS):
    import tomotopy

    model = tomotopy.LDAModel(k=k, alpha=alpha, eta=0.1, seed=1)
    model.optim_interval = 0  # or it would estimate alpha anew
    for text in texts:
        model.add_doc(text)
    with warnings.catch_warnings(action="ignore"):  # that threads make its result vary
        model.train(sweeps, workers=THREADS)
    return model


def get_tomotopy_phi(model, n_genes):
    phi = np.zeros((n_genes, model.k), dtype=np.float32)
    phi[np.array(list(model.used_vocabs), dtype=int)] = np.transpose(
        [model.get_topic_word_dist(k) for k in range(model.k)]
    )
    return phi


def get_tomotopy_theta(model):
    return np.array([text.get_topic_dist() for text in model.docs])


def make_titan_call(cells, *args, **kwargs):
    def run_titan():
        cs.tl.titan(cells, *args, rng=1, **kwargs)
        return cells

    return run_titan


def make_fit_benchmark(k, alpha=50, **options):
    training, *test = load_pbmc_tokens()
    texts, seen = to_documents(training), np.flatnonzero(training.sum(axis=0))
    observed, hidden = (pack_rows(RowBlocks.from_matrix(part[:, seen])) for part in test)
    return Benchmark(
        "tl.titan",
        f"tokens of 1,500 blood cells, K = {k}, alpha = {alpha:g}"
        + "".join(f", {n} = {v}" for n, v in options.items()),
        make_titan_call(ad.AnnData(training), k, alpha=alpha, transform=None, n_top_genes=None, **options),
        f"tomotopy, {SWEEPS} sweeps",
        lambda: fit_tomotopy(texts, k, alpha),
        metric="held-out perplexity",
        quality=lambda cells: compute_held_out_perplexity(observed, hidden, cells.varm["titan"][seen], alpha),
        peer_quality=lambda model: compute_held_out_perplexity(
            observed, hidden, get_tomotopy_phi(model, training.shape[1])[seen], alpha
        ),
    )


@case
def fit_20():
    return make_fit_benchmark(20)


@case
def fit_50():
    return make_fit_benchmark(50)


@case
def fit_20_nmf():
    """KL-NMF has the same likelihood. It gets its best start, and the iteration count that predicts best."""
    benchmark, training = make_fit_benchmark(20), load_pbmc_tokens()[0]

    def run_nmf(max_iter):
        with warnings.catch_warnings(action="ignore"):  # that it has not converged
            options = {"solver": "mu", "beta_loss": "kullback-leibler", "init": "random", "tol": 0, "random_state": 0}
            model = NMF(20, max_iter=max_iter, **options)
            counts = model.fit_transform(training).sum(axis=0) * model.components_.T + 0.1  # titan's prior
        return SimpleNamespace(varm={"titan": (counts / counts.sum(axis=0)).astype(np.float32)})

    max_iter = min((10, 20, 30, 40), key=lambda n: benchmark.quality(run_nmf(n)))
    peer_name = f"scikit-learn KL-NMF, {max_iter} iterations"
    return replace(benchmark, peer_name=peer_name, peer=lambda: run_nmf(max_iter), peer_quality=None)


def make_topica_benchmark(peer_name, function, *arguments, prior_tokens=0):
    benchmark, training = make_fit_benchmark(20), load_pbmc_tokens()[0]

    def score_topics(phi):
        counts = np.array(phi, dtype=np.float32) * (training.sum() / 20) + prior_tokens
        return benchmark.quality(SimpleNamespace(varm={"titan": counts / counts.sum(axis=0)}))

    arguments = to_documents(training), training.shape[1], 20, *arguments
    peer = IsolatedPeer(["topica==0.62.0"], "topica_peer", function, arguments)
    return replace(benchmark, peer_name=peer_name, peer=peer, peer_quality=score_topics)


@case
def fit_20_cvb0():
    """The fastest of topica's LDA samplers, at the minimum iteration count with a perplexity within 0.2% of ours."""
    return make_topica_benchmark(f"topica's LDA, {CVB0_ITERATIONS} CVB0 iterations", "fit_cvb0", 50, CVB0_ITERATIONS)


@case
def fit_20_topica_nmf():
    """With the start and the iteration count that predict best, and titan's prior."""
    return make_topica_benchmark("topica's KL-NMF, 20 iterations", "fit_nmf", 20, prior_tokens=0.1)


@case
def batch_factors():
    cells = ad.read_h5ad(get_reference_path("validation/single_cell/panc8.h5ad"))
    cells.X = sparse.csr_array(cells.X)
    return Benchmark(
        "tl.titan",
        "1,600 pancreas cells, 5 protocols as batch_key, K = 10",
        make_titan_call(cells, 10, batch_key="tech"),
        "tl.titan without batch_key",
        make_titan_call(cells.copy(), 10),
        metric="ARI with cell types",
        quality=lambda cells: adjusted_rand_score(cells.obs["cell_type"], cells.obsm["X_titan"].argmax(axis=1)),
    )


@case
def gibbs():
    """Our sweeps start from the fit, so the default of 50 reaches the peer's quality."""
    return make_fit_benchmark(20, sampler="gibbs")


@case
def pbmc3k():
    cells = ad.read_h5ad(get_reference_path("data/pbmc3k.h5ad"))
    return Benchmark(
        "tl.titan",
        "pbmc3k from raw counts, K = 20",
        make_titan_call(cells, 20),
        f"scanpy and tomotopy, {SWEEPS} sweeps",
        lambda: fit_tomotopy(to_documents(compute_clr_tokens(cells)), 20, 2.5),
        metric="training perplexity",
        quality=lambda cells: cells.uns["titan"]["perplexity"],
        peer_quality=lambda model: compute_training_perplexity(compute_clr_tokens(cells), model),
    )


def compute_training_perplexity(tokens, model):
    probabilities = (get_tomotopy_theta(model) @ get_tomotopy_phi(model, tokens.shape[1]).T)[tokens.tocoo().coords]
    return np.exp(-np.average(np.log(probabilities), weights=tokens.data))


@case
def atac():
    import mudata

    with warnings.catch_warnings(action="ignore"):
        multiome = mudata.read_h5mu(get_reference_path("data/a549_dex_rna_atac.h5mu"))
    tokens = sparse.csr_array(multiome["atac"].X > 0).astype(np.float32)
    rng = np.random.default_rng(7)
    training = rng.random(tokens.shape[0]) < 0.8
    texts, seen = to_documents(tokens[training]), np.flatnonzero(tokens[training].sum(axis=0))
    test = tokens[~training][:, seen]
    half = rng.random(test.nnz) < 0.5
    observed, hidden = (pack_rows(RowBlocks.from_matrix(with_values(test, test.data * part))) for part in (half, ~half))
    return Benchmark(
        "tl.titan",
        f"MuData, {training.sum():,} cells x 52,761 peaks, binary, K = 10",
        make_titan_call(multiome, 10, mod="atac", transform="binary", mask_obs=training),
        f"tomotopy, {SWEEPS} sweeps",
        lambda: fit_tomotopy(texts, 10, 5),
        metric="held-out perplexity",
        quality=lambda multiome: compute_held_out_perplexity(observed, hidden, multiome["atac"].varm["titan"][seen], 5),
        peer_quality=lambda model: compute_held_out_perplexity(
            observed, hidden, get_tomotopy_phi(model, tokens.shape[1])[seen], 5
        ),
    )


def make_projection_input():
    cells = cs.datasets.planted_topics(3000, 20, n_genes=6000, rng=9)
    training, new = cells[:1000].copy(), cells[1000:].copy()
    cs.tl.titan(training, 20)
    return cells, training, new, lambda weights: match_columns(new.obsm["true_weights"], weights)[1].mean()


@case
def fold_in():
    cells, training, new, recovery = make_projection_input()
    texts = to_documents(compute_clr_tokens(cells))
    model = fit_tomotopy(texts[:1000], 20, 2.5, 50)
    return Benchmark(
        "tl.project",
        "2,000 cells, K = 20",
        lambda: cs.tl.project(new, training, "titan") or new.obsm["titan_theta"],
        "tomotopy infer, all cells together, 20 sweeps",
        lambda: np.array(
            model.infer([model.make_doc(text) for text in texts[1000:]], 20, workers=THREADS, together=True)[0]
        ),
        metric="mean r with true usage",
        quality=recovery,
    )


def make_clr_benchmark(counts, label, per="gene"):
    with warnings.catch_warnings(action="ignore"):
        import muon

    def run_peer():
        with warnings.catch_warnings(action="ignore"):
            return muon.prot.pp.clr(bare, inplace=False, axis=int(per == "cell")).X  # as ours, it keeps the counts

    cells, bare = ad.AnnData(counts), ad.AnnData(counts)
    return Benchmark(
        "pp.clr",
        label,
        lambda: cs.pp.clr(cells, per=per) or cells.layers["clr"],
        "muon",
        run_peer,
        metric="mean value",
        quality=lambda values: values.astype(np.float64).mean(),
    )


@case
def clr_large():
    counts = cs.datasets.planted_topics(5000, 20, n_genes=8000, rng=7).X
    return make_clr_benchmark(sparse.vstack([counts] * 10, format="csr"), "50,000 x 8,000, sparse")
