"""The archetype model and its fit."""

from dataclasses import dataclass, replace
from typing import Literal, TypeAlias

import numpy as np

from cytostate._numerics.blocks import Array
from cytostate._numerics.matching import match_columns
from cytostate._numerics.parallel import ThreadExecutor

from .diffusion_extrema import compute_continuity
from .linear import compute_linear_affinities, fit_linear_archetypes
from .network import Network
from .selection import MIN_CONTINUITY
from .subsample import TrainingSubsample, compute_principal_axes

ModelKind: TypeAlias = Literal["auto", "network", "linear"]

_MAX_LINEAR_CELLS = 2000
_CELLS_PER_TASK = 4096
_N_STEPS = 700
_TRIAL_STEPS = 200
_MIN_VERTEX_CORRELATION = 0.95  # above it, the affinities of two networks describe the same vertices
_FULL_WEIGHT_CURVATURE = 3.0


@dataclass(frozen=True)
class ArchetypeModel:
    """Weighted mean of linear archetypes and an autoencoder, both on ``(points - center) / scale``.

    The field names are stored keys.
    """

    center: Array
    scale: float
    linear: Array
    network_weight: float = 0.0
    network: Network | None = None

    @property
    def archetypes(self) -> Array:
        """The (k, n_dims) coordinates of the archetypes."""
        return self.decode_affinities(np.eye(len(self.linear)))

    def compute_affinities(self, points: Array) -> Array:
        """Return (n_points, k) affinities, whose rows sum to 1."""
        scaled = (points - self.center) / self.scale
        if self.network is None:
            return compute_linear_affinities(scaled, self.linear)
        nonlinear = self.network.compute_affinities(scaled)
        return (
            nonlinear
            if self.network_weight == 1
            else self._blend_outputs(compute_linear_affinities(scaled, self.linear), nonlinear)
        )

    def decode_affinities(self, affinities: Array) -> Array:
        """Return the (n_points, n_dims) reconstruction from (n_points, k) affinities."""
        scaled = affinities @ self.linear
        if self.network is not None:
            scaled = self._blend_outputs(scaled, self.network.decoder(affinities))
        return scaled * self.scale + self.center

    def _blend_outputs(self, linear: Array, nonlinear: Array) -> Array:
        return linear + self.network_weight * (nonlinear - linear)


@dataclass(frozen=True)
class ArchetypeFit:
    """A model and the statistics that set its network weight. Statistics that were not computed are NaN or empty."""

    simplex: ArchetypeModel
    continuity: float
    curvature: float
    extrema: Array  # indices among all cells


def fit_archetype_model(
    sample: TrainingSubsample, k: int, model: ModelKind, rng: np.random.Generator, device: str | None
) -> ArchetypeFit:
    """Fit `k` archetypes, in descending order of mean affinity."""
    simplex = ArchetypeModel(
        sample.center, sample.scale, fit_linear_archetypes(sample.landmarks[:_MAX_LINEAR_CELLS], k, rng)
    )
    plane = compute_principal_axes(simplex.linear)[:, : k - 1]
    fit = ArchetypeFit(
        simplex, compute_continuity(sample.landmarks @ plane, k) if k > 2 else np.nan, np.nan, np.empty(0, np.int64)
    )
    supports_nonlinear_fit = sample.n_signal_axes >= k and not fit.continuity < MIN_CONTINUITY
    if model == "network" or (model == "auto" and supports_nonlinear_fit):
        fit = _add_network(fit, sample, model, rng, device)
    simplex = fit.simplex
    order = np.argsort(-simplex.compute_affinities(sample.landmarks * sample.scale + sample.center).mean(axis=0))
    network = None if simplex.network is None else simplex.network.reorder_archetypes(order)
    return replace(fit, simplex=replace(simplex, linear=simplex.linear[order], network=network))


def compute_affinities_and_errors(
    simplex: ArchetypeModel, points: Array, threads: ThreadExecutor
) -> tuple[Array, Array]:
    """Return float32 affinities (n_cells, k) and reconstruction errors (n_cells,) in units of `simplex.scale`."""

    def process_block(start: int) -> tuple[Array, Array]:
        block = points[start : start + _CELLS_PER_TASK]
        affinities = simplex.compute_affinities(block)
        errors = np.linalg.norm(simplex.decode_affinities(affinities) - block, axis=1) / simplex.scale
        return affinities.astype(np.float32), errors.astype(np.float32)

    affinities, errors = zip(*threads.map(process_block, range(0, len(points), _CELLS_PER_TASK)), strict=True)
    return np.concatenate(affinities), np.concatenate(errors)


def _add_network(
    fit: ArchetypeFit, sample: TrainingSubsample, model: ModelKind, rng: np.random.Generator, device: str | None
) -> ArchetypeFit:
    linear = fit.simplex.linear
    extrema = sample.find_extrema(len(linear))
    network = _train_network(sample, linear, sample.landmarks[extrema], rng, device)
    curvature = _compute_curvature(sample, network)
    weight = 1.0 if model == "network" else float(np.clip(curvature / _FULL_WEIGHT_CURVATURE, 0, 1))
    order = match_columns(
        compute_linear_affinities(sample.landmarks, linear), network.compute_affinities(sample.landmarks)
    )[0]
    simplex = replace(fit.simplex, network_weight=weight, network=network.reorder_archetypes(order) if weight else None)
    return ArchetypeFit(simplex, fit.continuity, curvature, sample.indices[extrema])


def _train_network(
    sample: TrainingSubsample, linear: Array, extrema: Array, rng: np.random.Generator, device: str | None
) -> Network:
    """Train from the linear archetypes and from the diffusion extrema, and return the better network."""
    from .training import Trainer

    trainers = [
        Trainer(
            sample.training,
            sample.compute_anchors(vertices),
            rng,
            n_steps=_N_STEPS,
            reweight_residuals=True,
            device=device,
        )
        for vertices in (linear, extrema)
    ]
    first, second = (trainer.train_until(_TRIAL_STEPS) for trainer in trainers)
    held_out = sample.held_out
    if (
        match_columns(first.compute_affinities(held_out), second.compute_affinities(held_out))[1].min()
        > _MIN_VERTEX_CORRELATION
    ):
        return trainers[second.compute_error(held_out) < first.compute_error(held_out)].train_until()
    # Linear archetypes can miss the vertices of a strongly nonlinear simplex, which leaves a large error. Extrema can
    # lie on a nuisance axis, which reduces the error slightly. So the extrema are selected only by a wide margin.
    first, second = (trainer.train_until() for trainer in trainers)
    return second if second.compute_error(held_out) < 0.6 * first.compute_error(held_out) else first


def _compute_curvature(sample: TrainingSubsample, network: Network) -> float:
    """Return the reduction in held-out error relative to PCA, in units of the largest remaining residual variance.

    Only the components above noise count, since a network also reduces the error by folding into weak components.
    """
    n_plane, residuals = len(network.decoder.first) - 1, sample.compute_residual_variances(network)
    n_axes = max(sample.n_signal_axes, n_plane)
    linear_error = np.square(sample.held_out @ sample.axes[:, n_plane:n_axes]).mean(axis=0).sum()
    return float((linear_error - residuals[:n_axes].sum()) / max(residuals.max(), 1e-12))
