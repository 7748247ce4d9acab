"""Simulated spatial patterns and xenograft sections."""

import numpy as np
import pandas as pd
from anndata import AnnData
from scipy import ndimage, sparse, special


def make_grid(side):
    return np.indices((side, side), dtype=float).reshape(2, -1).T


def simulate_patches(side, n_fields, scale, rng):
    """Return independent smooth fields (side * side, n_fields) with unit variance."""
    fields = ndimage.gaussian_filter(rng.standard_normal((3 * side, 3 * side, n_fields)), (scale, scale, 0))
    return fields[side:-side, side:-side].reshape(-1, n_fields) / fields.std()


def simulate_xenograft(profiles, planted_pairs, n_samples=3, side=24, library_size=3000, seed=0):
    """Mix `profiles[species]` (states x genes) in spots, with Cell Ranger's gene prefixes.

    The first human state lies with the first mouse state. Each of `planted_pairs`, (human state index, human gene,
    mouse gene), is expressed where that state is.
    """
    rng, parts, truth = np.random.default_rng(seed), {"human": [], "mouse": []}, {"human": [], "mouse": []}
    for _ in range(n_samples):
        fields = {species: simulate_patches(side, len(table), 2, rng) for species, table in profiles.items()}
        fields["mouse"][:, 0] = 0.9 * fields["human"][:, 0] + 0.45 * fields["mouse"][:, 0]
        weights = {species: special.softmax(1.5 * values, axis=1) for species, values in fields.items()}
        human_fraction = special.expit(0.5 + 0.7 * simulate_patches(side, 1, 3, rng))
        for column, (species, fraction) in enumerate({"human": human_fraction, "mouse": 1 - human_fraction}.items()):
            table = profiles[species]
            rates = weights[species] @ table.div(table.sum(axis=1), axis=0).to_numpy()
            for state, *genes in planted_pairs:
                rates[:, table.columns.get_loc(genes[column])] = 0.01 * weights["human"][:, state]
            parts[species].append(sparse.csr_matrix(rng.poisson(library_size * fraction * rates), dtype=np.float32))
            truth[species].append(weights[species])
    data = AnnData(sparse.hstack([sparse.vstack(part) for part in parts.values()], format="csr"))
    data.var_names = [*("GRCh38_" + profiles["human"].columns), *("mm10___" + profiles["mouse"].columns)]
    data.obs["sample"] = pd.Categorical(np.repeat([f"section_{i}" for i in range(n_samples)], side * side))
    data.obsm["spatial"] = np.tile(make_grid(side), (n_samples, 1))
    for species, table in profiles.items():
        data.obs[f"{species}_state"] = pd.Categorical(table.index[np.vstack(truth[species]).argmax(axis=1)])
    return data
