"""Simulations and measures of recovery for GMDF and its analyses, shared by tests and benchmarks."""

import anndata as ad
import numpy as np
import pandas as pd


def match_modules(scores, modules):
    """Programs x modules: whether at least half of a program's top m genes lie in a module of m genes."""
    ranks = np.argsort(np.argsort(-scores, axis=0, kind="stable"), axis=0)
    sizes = (modules > 0).sum(axis=0)
    return np.stack([2 * (ranks[genes] < m).sum(axis=0) >= m for genes, m in zip(modules.T > 0, sizes, strict=True)], 1)


def score_recovery(adata, key="gmdf"):
    programs, truth = adata.uns[key]["programs"], np.asarray(adata.uns["true_scopes"])
    real = ~programs["baseline"].to_numpy()
    matches = match_modules(adata.varm[f"{key}_score"][:, real], adata.varm["true_programs"])
    scopes, shared = programs["scope"].to_numpy(dtype=object)[real, None], truth == "shared"
    is_recovered = (matches & (scopes == truth)).any(axis=0)
    return {
        "shared_found": int(is_recovered[shared].sum()),
        "shared": int(shared.sum()),
        "specific_found": int(is_recovered[~shared].sum()),
        "specific": int((~shared).sum()),
        "specific_called_shared": int((matches & (scopes == "shared")).any(axis=0)[~shared].sum()),
        "surplus": int(real.sum() - is_recovered.sum()),
    }


def load_reference_simulation(path):
    """One of the simulations in the reference data, in the form of `cs.datasets.cohorts`, and its context columns."""
    stored = np.load(path)
    member, dataset = stored["a"].astype(bool), stored["dataset"]
    n_types = member.shape[1] - member.shape[0]
    obs = pd.DataFrame({"cohort": dataset}, index=np.arange(len(dataset)).astype(str))
    if n_types:
        obs.insert(0, "type", member[:, :n_types].argmax(axis=1)[dataset])
    scopes = [*(f"type={i}" for i in range(n_types)), *(f"cohort={i}" for i in range(len(member))), "shared"]
    adata = ad.AnnData(stored["counts"], obs=obs, varm={"true_programs": stored["truth"].T})
    adata.uns["true_scopes"] = np.array(scopes, dtype=object)[stored["owner"]]
    return adata, list(obs.columns)


def simulate_sample_effects(sizes, n_genes, *, between, sample_sd, effect=0.0, strays=0, seed=0):
    """Log values with unit noise and an effect of each sample and of depth. `between` gives a sample one group.

    `strays` cells of the first sample are then moved to the other group.
    """
    rng = np.random.default_rng(seed)
    sample = np.repeat(np.arange(len(sizes)), sizes)
    group = sample % 2 == 1 if between else rng.random(len(sample)) < rng.uniform(0.2, 0.8, len(sizes))[sample]
    group[:strays] ^= True
    log_size = rng.normal(0, 0.3, len(sample))
    values = rng.standard_normal((len(sample), n_genes), dtype=np.float32)
    values += rng.normal(0, sample_sd, (len(sizes), n_genes))[sample] + (10 + log_size + effect * group)[:, None]
    obs = pd.DataFrame({"sample": sample, "group": group, "depth": 5000 * np.exp(log_size)})
    return ad.AnnData(values, obs=obs.rename(index=str))
