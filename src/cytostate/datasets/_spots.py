"""Pseudo-spots of known composition, pooled from single cells."""

import numpy as np
import pandas as pd
from anndata import AnnData
from scipy import sparse

from cytostate._api import public_function
from cytostate._data.container import Container, Data
from cytostate._data.matrix import InputScale, read_matrix
from cytostate._errors import InputError
from cytostate._numerics.blocks import Array, as_dense
from cytostate._validation import check_count


@public_function
def pseudospots(
    data: Data,
    groupby: str,
    n_spots: int = 500,
    *,
    shifted: bool = False,
    spatial: bool = False,
    platform_sd: float = 1.0,
    mod: str | None = None,
    layer: str | None = None,
    input_scale: InputScale = "auto",
    rng: int | np.random.Generator | None = 0,
) -> AnnData:
    """Simulate spatial spots that each pool the counts of 3 to 10 cells, with a platform effect and half the UMIs.

    Parameters
    ----------
    groupby
        The column of `.obs` with the cell types. Each spot favours a few of them.
    n_spots
        The number of spots.
    shifted
        Make the types that are rare among the cells common among the spots.
    spatial
        Lay the spots out as a square section, in which each type is most abundant in one sector.
    platform_sd
        The standard deviation of the logarithm of the factor by which each gene is multiplied.

    Returns
    -------
    Counts in `.X`; each type's fraction of the pooled counts in `.obsm["truth"]`, with the types in
    `.uns["types"]`; how often each cell of `data` is in each spot in `.obsm["cells"]`; and the genes' factors in
    `.var["platform_factor"]`. With `spatial`, the coordinates on a grid of spacing 100 in `.obsm["spatial"]`.

    Examples
    --------
    >>> import cytostate as cs
    >>> cs.datasets.pseudospots(cs.datasets.pbmc(), "cell_type", 20).obsm["truth"].shape
    (20, 10)
    """
    check_count("n_spots", n_spots)
    if not 0 <= platform_sd <= 10:
        raise InputError(f"platform_sd must be between 0 and 10; got {platform_sd!r}.")
    container, generator = Container(data, mod), np.random.default_rng(rng)
    types = container.get_groups(groupby)
    matrix = read_matrix(container, "counts", layer=layer, input_scale=input_scale, layout="csr")
    counts, members = matrix.rows.collect(), types.get_member_indices()
    abundances = 1 / types.sizes if shifted else types.sizes
    coordinates = 100.0 * np.column_stack(np.divmod(np.arange(n_spots), np.ceil(np.sqrt(n_spots))))
    mixtures = (
        _compute_sector_mixtures(coordinates, abundances)
        if spatial
        else generator.dirichlet(2 * abundances / abundances.sum(), n_spots)
    )
    cell_counts = generator.multinomial(generator.integers(3, 11, n_spots), mixtures)
    spots = np.concatenate([np.repeat(np.arange(n_spots), column) for column in cell_counts.T])
    cells = np.concatenate(
        [generator.choice(type_cells, n) for type_cells, n in zip(members, cell_counts.sum(axis=0), strict=True)]
    )
    pooling = sparse.csr_matrix((np.ones(len(cells), np.float32), (spots, cells)), shape=(n_spots, counts.shape[0]))

    factors = generator.lognormal(0, platform_sd, counts.shape[1])
    pooled = as_dense(pooling @ counts)
    rates = pooled * factors
    rates *= (pooled.sum(axis=1) / 2 / np.maximum(rates.sum(axis=1), 1e-30))[:, None]
    by_type = pooling @ (np.eye(len(types))[types.codes] * counts.sum(axis=1)[:, None])
    names = pd.Index([f"spot_{i}" for i in range(n_spots)])
    truth = by_type / np.maximum(by_type.sum(axis=1, keepdims=True), 1e-30)
    return AnnData(
        sparse.csr_matrix(generator.poisson(rates), dtype=np.float32),
        obs=pd.DataFrame(index=names),
        var=pd.DataFrame({"platform_factor": factors}, index=matrix.genes),
        obsm={"truth": truth, "cells": pooling} | ({"spatial": coordinates} if spatial else {}),
        uns={"types": np.array(types.labels, dtype=object)},
    )


def _compute_sector_mixtures(coordinates: Array, abundances: Array) -> Array:
    """Return type proportions (n_spots, n_types) in angular sectors that blend towards the centre."""
    angles = 2 * np.pi * np.arange(len(abundances)) / len(abundances)
    offsets = (coordinates - coordinates.mean(axis=0)) / max(coordinates.max(), 1)
    mixtures = abundances * np.exp(8 * offsets @ np.array([np.cos(angles), np.sin(angles)]))
    return mixtures / mixtures.sum(axis=1, keepdims=True)
