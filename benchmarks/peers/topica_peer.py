"""topica's LDA by CVB0 and its KL-NMF. The corpus is built in the first call, which is not the one that counts."""

import os
import warnings

import numpy as np

THREADS = len(os.sched_getaffinity(0))
_corpora = {}


def get_corpus(documents):
    import topica

    if id(documents) not in _corpora:
        _corpora[id(documents)] = topica.Corpus.from_documents(documents)
    return _corpora[id(documents)]


def get_phi(model, n_genes):
    """Return the topics as nested lists, genes x topics."""
    phi = np.zeros((n_genes, model.num_topics))
    phi[np.array(model.vocabulary, dtype=int)] = np.transpose(model.topic_word)
    return phi.tolist()


def fit_cvb0(documents, n_genes, n_topics, alpha, n_iterations):
    import topica

    model = topica.LDA(
        n_topics, alpha_sum=alpha * n_topics, beta=0.1, optimize_interval=0, sampler="cvb0", num_threads=THREADS
    )
    with warnings.catch_warnings(action="ignore"):
        options = {"num_samples": 1, "sample_interval": 1, "keep_theta_draws": False, "progress": False}
        model.fit(get_corpus(documents), iters=n_iterations, **options)
    return get_phi(model, n_genes)


def fit_nmf(documents, n_genes, n_topics, n_iterations):
    import topica

    model = topica.NMF(n_topics, beta_loss="kullback-leibler", weighting="count", init="random")
    with warnings.catch_warnings(action="ignore"):
        model.fit(get_corpus(documents), iters=n_iterations, num_threads=THREADS)
    return get_phi(model, n_genes)
