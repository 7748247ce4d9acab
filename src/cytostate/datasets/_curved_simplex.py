"""Simulated cells on a nonlinear simplex."""

import numpy as np
import pandas as pd
from anndata import AnnData
from scipy import sparse

from cytostate._api import public_function
from cytostate._errors import InputError
from cytostate._numerics.blocks import Array
from cytostate._validation import check_count, check_positive


@public_function
def curved_simplex(
    n_cells: int = 2000,
    n_archetypes: int = 4,
    *,
    radius: float = 2.0,
    concentration: float = 1.0,
    n_features: int | None = None,
    noise: float = 0.0,
    counts: bool = False,
    rng: int | np.random.Generator | None = 0,
) -> AnnData:
    """Simulate cells on a simplex that is projected onto a sphere, as in the AAnet paper.

    Parameters
    ----------
    n_cells
        The number of cells.
    n_archetypes
        The number of vertices.
    radius
        The length of an edge before it is wrapped onto the unit sphere: 0.02 is linear, 2 nonlinear, 5 nearly closed.
    concentration
        Of the Dirichlet distribution of the affinities: 1 fills the simplex evenly, less favours its vertices.
    n_features
        The number of features, into which the sphere is randomly rotated. By default `n_archetypes`, or 500 genes.
    noise
        The standard deviation of Gaussian noise in each feature, relative to that of the first principal component.
    counts
        Draw Poisson counts, 1,000 to 10,000 a cell, whose log rates are linear in the coordinates on the sphere.
    rng
        A seed or a NumPy generator.

    Returns
    -------
    Coordinates or sparse counts in `.X`. The truth is in `.obsm["true_weights"]` (the affinities) and
    `.varm["true_loadings"]` (the archetypes; for counts, in counts per 10,000).

    Examples
    --------
    >>> import cytostate as cs
    >>> cs.datasets.curved_simplex(500, 3, counts=True).shape
    (500, 500)
    """
    k = check_count("n_archetypes", n_archetypes, minimum=2)
    width = check_count("n_features", n_features, minimum=k) if n_features is not None else max(500 * counts, k)
    check_positive("radius", radius)
    if not noise >= 0:
        raise InputError(f"noise must be 0 or more; got {noise!r}.")
    generator = np.random.default_rng(rng)
    alpha = np.full(k, check_positive("concentration", concentration))
    affinities = generator.dirichlet(alpha, check_count("n_cells", n_cells, minimum=2))
    # The last k rows are the archetypes.
    coordinates = wrap_on_sphere(np.vstack([affinities, np.eye(k)]), radius)
    center = coordinates[:-k].mean(axis=0)
    pc1_std = np.linalg.norm(coordinates[:-k] - center, 2) / np.sqrt(n_cells)
    if counts:
        effects = 0.5 * generator.standard_normal((k, width)) * (generator.random((k, width)) < 0.3)
        values = (coordinates - center) / pc1_std @ effects + generator.standard_normal(width)
    else:
        values = coordinates if width == k else coordinates @ np.linalg.qr(generator.standard_normal((width, k)))[0].T
    if noise:
        values[:-k] += noise * (1 if counts else pc1_std) * generator.standard_normal((n_cells, width))
    matrix, archetypes = _draw_counts(values, k, generator) if counts else (values[:-k].astype(np.float32), values[-k:])
    return AnnData(
        matrix,
        obs=pd.DataFrame(index=[f"cell_{i}" for i in range(n_cells)]),
        var=pd.DataFrame(index=[f"{'gene' if counts else 'feature'}_{i}" for i in range(width)]),
        obsm={"true_weights": affinities},
        varm={"true_loadings": archetypes.T.copy()},
    )


def wrap_on_sphere(affinities: Array, radius: float) -> Array:
    """Map `affinities` (n_cells, k) to the unit sphere by inverse stereographic projection.

    The simplex is nearly regular; its last vertex is that of the AAnet paper's simulation.
    """
    k = affinities.shape[1]
    shift = (1 + 1 / np.sqrt(k)) / ((k - 1) * np.sqrt(2))
    vertices = np.vstack([np.eye(k - 1) / np.sqrt(2) - shift, np.full(k - 1, 1 / (2 * np.sqrt(k)))])
    planar = radius * affinities @ vertices
    squared_norms = np.square(planar).sum(axis=1, keepdims=True)
    return np.hstack([squared_norms - 1, 2 * planar]) / (squared_norms + 1)


def _draw_counts(log_rates: Array, k: int, rng: np.random.Generator) -> tuple[sparse.csr_matrix, Array]:
    proportions = np.exp(log_rates)
    proportions /= proportions.sum(axis=1, keepdims=True)
    library_sizes = 10 ** rng.uniform(3, 4, (len(proportions) - k, 1))
    return sparse.csr_matrix(rng.poisson(library_sizes * proportions[:-k]).astype(np.float32)), 1e4 * proportions[-k:]
