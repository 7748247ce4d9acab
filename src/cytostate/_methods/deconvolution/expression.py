"""Stage 2 of XDec-SM: cell-type-specific expression by non-negative regression of each gene on the proportions."""

from collections.abc import Iterator

import numpy as np

from cytostate._numerics.blocks import Array
from cytostate._numerics.constrained_lstsq import solve_constrained

from .factorize import normalize_rows

_MIN_PROPORTION = 1e-6
_PRIOR_SAMPLES, _PRIOR_WEIGHT = 0.3, 0.01  # the weight of a prior profile in pure samples: fixed, and per sample


def compute_regression_sums(
    block: Array, design: Array, groups: Array, n_groups: int, normalize: bool
) -> tuple[Array, Array]:
    """Return ``design.T @ block`` (n_groups, k, n_genes) and the sums of squares (n_groups, n_genes), in float64."""
    products = np.zeros((n_groups, design.shape[1], block.shape[1]))
    squares = np.zeros((n_groups, block.shape[1]))
    for group in np.unique(groups[groups >= 0]):
        rows = np.flatnonzero(groups == group)
        values = block[rows].astype(np.float64, copy=False)
        values = 1e6 * normalize_rows(values) if normalize else values
        products[group], squares[group] = design[rows].T @ values, np.einsum("ij,ij->j", values, values)
    return products, squares


def find_present_components(proportions: Array) -> Array:
    """Return the mask (k,) of the components whose proportion exceeds rounding error in at least one sample."""
    return proportions.max(axis=0, initial=0) > _MIN_PROPORTION


def has_full_rank(proportions: Array) -> bool:
    """Return whether the columns of `proportions` (n_samples, k) are linearly independent."""
    spectrum = np.linalg.svd(proportions / np.linalg.norm(proportions, axis=0), compute_uv=False)
    return bool(spectrum[-1] > 1e-5 * spectrum[0])


def estimate_expression(proportions: Array, products: Array, squares: Array) -> tuple[Array, Array]:
    """Return the mean expression and its standard error, both (n_genes, k), from `compute_regression_sums`.

    The standard error is that of ordinary least squares: it ignores the bound at zero and the error of `proportions`.
    """
    n_samples, k = proportions.shape
    gram, targets = proportions.T @ proportions, np.ascontiguousarray(products.T)
    means = solve_constrained(gram, targets, "nonnegative")
    rss = np.maximum(squares + np.einsum("ij,ij->i", means @ gram - 2 * targets, means), 0)
    return means, np.outer(np.sqrt(rss / (n_samples - k)), np.sqrt(np.linalg.inv(gram).diagonal()))


def estimate_profiles(proportions: Array, products: Array, prior: Array) -> Array:
    """Return profiles (k, n_genes) by non-negative ridge regression towards `prior` (k, n_genes).

    `products` is ``proportions.T @ values``. The prior decides the profile of a component that is rare or constant.
    """
    weight = _PRIOR_SAMPLES + _PRIOR_WEIGHT * len(proportions)
    gram = proportions.T @ proportions + weight * np.eye(len(prior))
    return solve_constrained(gram, (products + weight * prior).T, "nonnegative").T


def split_expression(values: Array, proportions: Array, profiles: Array, membership: Array) -> Iterator[Array]:
    """Yield the expression (n_samples, n_genes) of each group of components in each sample.

    Each value is divided among the components in proportion to their expected contributions, which is the posterior
    mean under a multinomial model (Chu et al. 2022). `membership` is (k, n_groups), with entries 0 and 1.
    """
    proportions, profiles = proportions + _MIN_PROPORTION, profiles + 1e-6 * profiles.mean()
    ratios = values / (proportions @ profiles)
    for members in membership.T:
        yield ratios * (normalize_rows(proportions * members) @ profiles)
