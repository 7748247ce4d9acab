"""Tools on samples and patients."""

import warnings

import anndata as ad
import numpy as np
import pandas as pd

import cytostate as cs
from benchmarks.harness import Benchmark, IsolatedPeer, case

FEATURES = [f"f{i}" for i in range(20)]


def make_patients(n_patients):
    rng = np.random.default_rng(43)
    table = pd.DataFrame(rng.normal(size=(n_patients, 20)), [f"p{i}" for i in range(n_patients)], FEATURES)
    table["age"], table["arm"] = rng.normal(60, 10, n_patients), pd.Categorical(rng.choice(["a", "b"], n_patients))
    table["time"], table["event"] = (
        np.ceil(rng.exponential(900 * np.exp(-table["f0"] / 2))),
        rng.random(n_patients) < 0.4,
    )
    table["responds"] = table["f0"] + rng.normal(size=n_patients) > 0
    return ad.AnnData(obs=table)


def make_survival_benchmark(n_patients):
    data = make_patients(n_patients)

    def run_cytostate():
        cs.tl.survival(data, FEATURES, time="time", event="event", covariates="age")
        return data.uns["survival"]["table"]["hazard_ratio"][0]

    peer = IsolatedPeer(["lifelines"], "survival", "with_lifelines", (data.obs.to_dict("list"), FEATURES))
    return Benchmark(
        "tl.survival", f"{n_patients:,} patients x 20", run_cytostate, "lifelines", peer, "hazard ratio", float
    )


@case
def survival_large():
    return make_survival_benchmark(1000)


@case
def meta_programs():
    from sklearn.decomposition import NMF

    data = cs.datasets.tumours(rng=45)

    warnings.simplefilter("ignore")  # at its default number of iterations, NMF warns of every fit

    def run_nmf():
        for name in data.obs["tumour"].cat.categories:
            counts = data[data.obs["tumour"] == name].X.toarray()
            values = np.log1p(1e4 * counts / counts.sum(axis=1, keepdims=True))
            for k in (4, 6, 8, 10):
                NMF(k, init="nndsvda", random_state=0).fit(np.maximum(values - values.mean(axis=0), 0))

    peer = "scikit-learn NMF per tumour and k, no grouping"
    return Benchmark(
        "tl.meta_programs", "12 tumours x 200 cells", lambda: cs.tl.meta_programs(data, "tumour"), peer, run_nmf
    )
