"""The linear mixed model ``y ~ group + log library size + (1 | sample)``, fitted by REML to all genes at once.

With gamma the ratio of sample variance to residual variance, a sample of n cells has the weight ``w = n / (1 + gamma
n)``. The sample means and the pooled within-sample products are sufficient statistics. Genes are on the last axis of
all arrays, which are float64.
"""

from dataclasses import dataclass, replace

import numpy as np

from cytostate._numerics.blocks import Array

_GAMMA_GRID = np.append(0, np.geomspace(1e-3, 1e5, 33))  # gamma times the mean size of a sample
_MAX_STEPS, _STEP_TOLERANCE = 30, 1e-6
_GROUP_COLUMN = 1
_VARIANCE_INFLATION = 3  # for the uncertainty of gamma; the smallest that controlled type I error in simulations


@dataclass(frozen=True)
class SufficientStatistics:
    """Sufficient statistics. The columns of x are the intercept, the group indicator and the log library size."""

    sizes: Array  # of the samples
    x: Array  # samples x 3: means
    xx: Array  # 3 x 3: products within samples. A column that is left out is 0, with 1 on the diagonal here.
    n_fixed: int
    y: Array  # samples x genes: means
    xy: Array  # 3 x genes
    yy: Array
    floor: Array  # the sum of squares below which a gene's residual is rounding error

    @property
    def residual_df(self) -> float:
        """The residual degrees of freedom."""
        return float(self.sizes.sum() - self.n_fixed)

    @property
    def between_samples(self) -> bool:
        """Whether no sample has cells of both groups."""
        return bool(self.xx[_GROUP_COLUMN, _GROUP_COLUMN] == 0)

    @property
    def within_fraction(self) -> float:
        """The fraction of the group indicator's variance that lies within samples."""
        n_first = self.sizes @ self.x[:, _GROUP_COLUMN]
        return float(self.xx[_GROUP_COLUMN, _GROUP_COLUMN] / (n_first * (1 - n_first / self.sizes.sum())))

    def select_genes(self, genes: Array | slice) -> "SufficientStatistics":
        """Return the statistics of a subset of genes."""
        return replace(self, y=self.y[:, genes], xy=self.xy[:, genes], yy=self.yy[genes], floor=self.floor[genes])


@dataclass(frozen=True)
class Contrast:
    """The group difference per gene, with its standard error and degrees of freedom."""

    estimate: Array
    error: Array
    df: Array


class RemlProfile:
    """The fit at a fixed gamma per gene, with the derivatives of the REML criterion with respect to gamma."""

    def __init__(self, statistics: SufficientStatistics, gamma: Array) -> None:
        self.data, self.gamma = statistics, gamma
        x, m = statistics.x, statistics.residual_df
        w = self.w = 1 / (1 / statistics.sizes[:, None] + gamma)
        outer = (x[:, :, None] * x[:, None]).reshape(len(x), 9).T
        inverse = self.inverse = _invert_symmetric(statistics.xx[:, :, None] + (outer @ w).reshape(3, 3, -1))
        weighted = w * statistics.y
        right = statistics.xy + x.T @ weighted
        self.beta = np.einsum("ijg,jg->ig", inverse, right)
        self.squares = np.maximum(
            statistics.yy + _dot_columns(weighted, statistics.y) - _dot_columns(right, self.beta), statistics.floor
        )

        self.residuals = statistics.y - x @ self.beta
        weighted_residuals, w2 = w * self.residuals, w * w
        hat_derivative = np.einsum("ijg,jkg->ikg", inverse, (outer @ w2).reshape(3, 3, -1))
        score_derivative = x.T @ (w * weighted_residuals)
        self.squares_slope = -_dot_columns(weighted_residuals, weighted_residuals) / self.squares
        squares_curvature = (
            2
            * (
                _dot_columns(w * weighted_residuals, weighted_residuals)
                - np.einsum("ig,ijg,jg->g", score_derivative, inverse, score_derivative)
            )
            / self.squares
        )
        self.variance_slope = (
            _dot_columns(hat_derivative[_GROUP_COLUMN], inverse[_GROUP_COLUMN]) / inverse[_GROUP_COLUMN, _GROUP_COLUMN]
        )
        self.trace = w.sum(axis=0) - np.einsum("iig->g", hat_derivative)
        cubes = _dot_columns(inverse.reshape(9, -1), outer @ (w2 * w))
        self.trace_of_square = w2.sum(axis=0) - 2 * cubes + np.einsum("ijg,jig->g", hat_derivative, hat_derivative)
        self.slope = m * self.squares_slope + self.trace
        self.curvature = m * (squares_curvature - self.squares_slope**2) - self.trace_of_square

    def compute_satterthwaite_test(self) -> Contrast:
        """Return Satterthwaite's test as in lmerTest: gamma = 0 gives all residual degrees of freedom."""
        df = self._compute_df(self.squares_slope, np.where(self.gamma > 0, self.curvature, 0))
        error = np.sqrt(self.squares / self.data.residual_df * self.inverse[_GROUP_COLUMN, _GROUP_COLUMN])
        return Contrast(self.beta[_GROUP_COLUMN], error, df)

    def compute_calibrated_test(self) -> Contrast:
        """Return Satterthwaite's test with small-sample corrections.

        At an estimate of gamma = 0, the expected information gives the degrees of freedom. If the groups differ mostly
        between samples, the standard error also accounts for the uncertainty of the weights.
        """
        statistics = self.data
        if len(statistics.sizes) == 1:
            return self.compute_satterthwaite_test()
        information = self.trace_of_square - self.trace**2 / statistics.residual_df
        gamma_variance = 2 / np.where(information > 1e-9 * self.trace_of_square, information, np.inf)
        if statistics.between_samples:
            gamma_offset = _VARIANCE_INFLATION * np.sqrt(gamma_variance)
            return RemlProfile(statistics, self.gamma + gamma_offset)._compute_knapp_hartung_test(gamma_offset)
        test = self.compute_satterthwaite_test()
        df = np.where(self.gamma > 0, test.df, self._compute_df(-self.trace / statistics.residual_df, information))
        inflation = (
            _VARIANCE_INFLATION * gamma_variance * self._compute_weight_sensitivity()
            if statistics.within_fraction < 0.5
            else 0
        )
        return Contrast(test.estimate, test.error * np.sqrt(1 + inflation), df)

    def _compute_knapp_hartung_test(self, gamma_offset: Array) -> Contrast:
        """Return the test of Knapp and Hartung (2003), which for equal sample sizes is the t-test on sample means.

        It is anti-conservative if gamma is underestimated, so this profile's gamma was increased by `gamma_offset`.
        Where the offset deflates the standard error, as when one group has the small samples, the error is rescaled and
        the degrees of freedom are reduced.
        """
        statistics = self.data
        df = len(statistics.sizes) - 3 + np.einsum("ijg,ij->g", self.inverse, statistics.xx)
        scatter = np.maximum(_dot_columns(self.w * self.residuals, self.residuals), statistics.floor) / df
        deflation = np.maximum((1 - gamma_offset * self.variance_slope) / (1 - gamma_offset * self.trace / df), 1)
        # Satterthwaite's count for this scatter at the estimated gamma. For samples of one size it equals df.
        mean = df - gamma_offset * self.trace
        effective_df = mean**2 / np.maximum(
            mean - gamma_offset * self.trace + gamma_offset**2 * self.trace_of_square, 1e-300
        )
        error = np.sqrt(scatter * deflation * self.inverse[_GROUP_COLUMN, _GROUP_COLUMN])
        return Contrast(self.beta[_GROUP_COLUMN], error, np.clip(effective_df, np.minimum(df, 1), df))

    def _compute_weight_sensitivity(self) -> Array:
        """Return the estimate's relative variance increase per unit variance of gamma (Kackar and Harville 1984)."""
        influence = self.w * (self.data.x @ self.inverse[_GROUP_COLUMN])
        score_derivative = self.data.x.T @ (self.w * influence)
        added = _dot_columns(self.w * influence, influence) - np.einsum(
            "ig,ijg,jg->g", score_derivative, self.inverse, score_derivative
        )
        return np.maximum(added, 0) / self.inverse[_GROUP_COLUMN, _GROUP_COLUMN]

    def _compute_df(self, squares_slope: Array, curvature: Array) -> Array:
        uncertainty = (squares_slope + self.variance_slope) ** 2 / np.where(curvature > 0, curvature, np.inf)
        return np.maximum(1 / (1 / self.data.residual_df + uncertainty), 1)


def fit_reml(statistics: SufficientStatistics) -> RemlProfile:
    """Optimise gamma per gene: a search on a common grid, then safeguarded Newton iterations in the best interval."""
    n_genes = len(statistics.yy)
    if len(statistics.sizes) == 1 or statistics.sizes.max() == 1:  # sample effects are not identifiable
        return RemlProfile(statistics, np.zeros(n_genes))
    grid = _GAMMA_GRID / statistics.sizes.mean()
    best = _compute_reml_criterion(statistics, grid).argmin(axis=0)
    gamma, low, high = grid[best], grid[np.maximum(best - 1, 0)], grid[np.minimum(best + 1, len(grid) - 1)]
    active = np.arange(n_genes)
    for _ in range(_MAX_STEPS):
        current = gamma[active]
        profile = RemlProfile(statistics.select_genes(active), current)
        low, high = np.where(profile.slope < 0, current, low), np.where(profile.slope < 0, high, current)
        newton = current - profile.slope / np.where(profile.curvature > 0, profile.curvature, np.nan)
        gamma[active] = np.where((newton >= low) & (newton <= high), newton, (low + high) / 2)
        is_unconverged = np.abs(gamma[active] - current) > _STEP_TOLERANCE * (current + grid[1])
        active, low, high = active[is_unconverged], low[is_unconverged], high[is_unconverged]
        if len(active) == 0:
            break
    return RemlProfile(statistics, gamma)


def _compute_reml_criterion(statistics: SufficientStatistics, grid: Array) -> Array:
    """Return minus twice the restricted log-likelihood, of shape (n_grid, n_genes)."""
    w = 1 / (1 / statistics.sizes + grid[:, None])
    weighted = w[:, None] * statistics.x.T
    root = np.linalg.cholesky(statistics.xx + weighted @ statistics.x)
    whitened = np.linalg.inv(root) @ np.concatenate([weighted, np.broadcast_to(np.eye(3), root.shape)], axis=2)
    explained = (whitened.reshape(3 * len(grid), -1) @ np.vstack([statistics.y, statistics.xy])).reshape(
        len(grid), 3, -1
    )
    squares = np.maximum(
        statistics.yy + w @ statistics.y**2 - np.einsum("kig,kig->kg", explained, explained), statistics.floor
    )
    constants = np.log(statistics.sizes / w).sum(axis=1) + 2 * np.log(np.einsum("kii->ki", root)).sum(axis=1)
    return statistics.residual_df * np.log(squares) + constants[:, None]


def _invert_symmetric(matrices: Array) -> Array:
    """Invert symmetric matrices of shape (3, 3, n_genes) by cofactors."""
    (a, b, c), (_, d, e), (_, _, f) = matrices
    first = d * f - e * e, c * e - b * f, b * e - c * d
    mixed = b * c - a * e
    cofactors = np.array([first, (first[1], a * f - c * c, mixed), (first[2], mixed, a * d - b * b)])
    return cofactors / (a * first[0] + b * first[1] + c * first[2])


def _dot_columns(a: Array, b: Array) -> Array:
    return np.einsum("ig,ig->g", a, b)
