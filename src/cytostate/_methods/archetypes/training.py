"""Training of the AAnet autoencoder (Venkat et al. 2025) in torch.

Backpropagation and Adam are explicit, since the overhead of autograd dominates in a network of this size.
"""

from itertools import pairwise

import numpy as np
import torch

from cytostate._errors import InputError
from cytostate._numerics.blocks import Array
from cytostate._numerics.torch_threads import limit_torch_threads

from .network import Network, Perceptron, append_bias_column, build_barycentric_map

_HIDDEN_UNITS = 64
_BATCH_SIZE = 128
HULL_WEIGHT = 30.0
_LEARNING_RATE = 1.5e-2
_BETAS = (0.9, 0.95)
_WARM_UP_STEPS = 20
_ANCHORED_STEPS = 100
_ENCODER_LAYERS = 3


def check_device(device: str) -> None:
    """Raise `InputError` if torch cannot allocate a tensor on `device`."""
    try:
        torch.zeros(1, device=device).cpu()
    except (RuntimeError, AssertionError, ImportError) as error:
        raise InputError(f"torch cannot use device={device!r} here: {error}. Leave device out for the CPU.") from error


class Autoencoder:
    """The weights of all layers in one flat float32 tensor, and the gradient of the AAnet loss."""

    def __init__(self, n_dims: int, k: int, rng: np.random.Generator, device: str | None) -> None:
        sizes = [n_dims + 1, _HIDDEN_UNITS, _HIDDEN_UNITS, k, _HIDDEN_UNITS, _HIDDEN_UNITS, n_dims]
        layers = [_initialize_layer(*shape, i, rng) for i, shape in enumerate(pairwise(sizes))]

        def flatten_layers(parts: list[Array]) -> torch.Tensor:
            return torch.tensor(np.concatenate([part.ravel() for part in parts]), dtype=torch.float32, device=device)

        def split_layers(values: torch.Tensor) -> list[torch.Tensor]:
            parts = values.split([weights.size for weights, _ in layers])
            return [part.view(shape) for part, shape in zip(parts, pairwise(sizes), strict=True)]

        self.weights, self.trainable = (
            flatten_layers([w for w, _ in layers]),
            flatten_layers([mask for _, mask in layers]),
        )
        self.gradient = torch.zeros_like(self.weights)
        self.layers, self._layer_gradients = split_layers(self.weights), split_layers(self.gradient)
        self._transposed = [layer.T for layer in self.layers]
        self._barycentric = torch.tensor(build_barycentric_map(k), device=device)
        self._vertices = torch.eye(k, dtype=torch.float32, device=device)

    def compute_gradient(
        self, batch: torch.Tensor, noise: torch.Tensor, metric: torch.Tensor, anchor_weight: float
    ) -> torch.Tensor:
        """Fill `gradient` for a batch that ends in the k anchors, and return the residuals of its other rows.

        The loss is the mean of ``r' metric r + HULL_WEIGHT * (sum of negative coordinates)^2`` over those rows, plus
        `anchor_weight` times the mean squared difference between the anchors' coordinates and the identity.
        """
        n_cells, k = noise.shape
        inputs = [batch]
        for i, layer in enumerate(self.layers):
            output = torch.mm(inputs[-1], layer)
            if i + 1 == _ENCODER_LAYERS:
                coordinates = torch.mm(output, self._barycentric)
                output = output[:n_cells].add_(noise)
            inputs.append(output.relu_() if (i + 1) % _ENCODER_LAYERS else output)
        residuals = inputs.pop().sub_(batch[:n_cells, :-1])

        negative = coordinates.clamp(max=0)
        coordinate_gradient = negative.sign().mul_(negative.sum(dim=1, keepdim=True)).mul_(-2 * HULL_WEIGHT / n_cells)
        torch.mul(coordinates[n_cells:] - self._vertices, 2 * anchor_weight / k**2, out=coordinate_gradient[n_cells:])

        delta = torch.mm(residuals, metric).mul_(2 / n_cells)
        for i in reversed(range(len(self.layers))):
            torch.mm(inputs[i].T, delta, out=self._layer_gradients[i])
            if i == _ENCODER_LAYERS:
                latent_gradient = torch.mm(coordinate_gradient, self._barycentric.T)
                latent_gradient[:n_cells].addmm_(delta, self._transposed[i])
                delta = latent_gradient
            elif i:
                delta = torch.mm(delta, self._transposed[i]).mul_(inputs[i].sign())  # ReLU derivative
        self.gradient.mul_(self.trainable)
        return residuals

    def export_network(self) -> Network:
        """Return the network as arrays, with barycentric coordinates instead of the latent units."""
        layers = [layer.cpu().numpy().copy() for layer in self.layers]
        barycentric = self._barycentric.cpu().numpy()
        layers[_ENCODER_LAYERS - 1] = layers[_ENCODER_LAYERS - 1] @ barycentric
        layers[_ENCODER_LAYERS] = np.linalg.inv(barycentric) @ layers[_ENCODER_LAYERS]
        return Network(Perceptron(*layers[:_ENCODER_LAYERS]), Perceptron(*layers[_ENCODER_LAYERS:]))


class Trainer:
    """Adam training on centred (n_points, n_dims) `points` of total variance 1, from (k, n_dims) `anchors`.

    `reweight_residuals` down-weights directions with a persistently large residual, so that the network does not fit
    nuisance variation.
    """

    def __init__(
        self,
        points: Array,
        anchors: Array,
        rng: np.random.Generator,
        *,
        n_steps: int,
        reweight_residuals: bool,
        device: str | None,
    ) -> None:
        self._rng, self._n_steps, self._reweight_residuals, self._device = rng, n_steps, reweight_residuals, device
        self._n_points, (self._k, n_dims), self._step = len(points), anchors.shape, 0
        with limit_torch_threads(), torch.inference_mode():
            self._model = Autoencoder(n_dims, self._k, rng, device)
            self._inputs = torch.as_tensor(append_bias_column(np.vstack([points, anchors])), device=device)
            self._moments = torch.zeros_like(self._model.weights), torch.zeros_like(self._model.weights)
            self._metric = torch.eye(n_dims, dtype=torch.float32, device=device)
            self._residual_covariance = torch.zeros_like(self._metric)

    def train_until(self, last_step: int | None = None) -> Network:
        """Train up to `last_step`, by default to the end, and return the current network."""
        steps = range(self._step, last_step or self._n_steps)
        with limit_torch_threads(), torch.inference_mode():
            for step, rows, noise in zip(steps, *self._draw_batches(steps), strict=True):
                batch, anchor_weight = self._inputs.index_select(0, rows), 5 * max(1 - step / _ANCHORED_STEPS, 0)
                residuals = self._model.compute_gradient(batch, noise, self._metric, anchor_weight)
                self._apply_adam_step(step)
                if self._reweight_residuals:
                    self._residual_covariance.addmm_(residuals.T, residuals, beta=0.8, alpha=0.2 / _BATCH_SIZE)
                    if step % 10 == 9:
                        self._metric.copy_(
                            torch.from_numpy(_compute_residual_weights(self._residual_covariance.cpu().numpy()))
                        )
            self._step = steps.stop
            return self._model.export_network()

    def _draw_batches(self, steps: range) -> tuple[torch.Tensor, torch.Tensor]:
        """Draw the row indices and the linearly annealed latent noise of each step."""
        k = self._k
        rows = self._rng.integers(self._n_points, size=(len(steps), _BATCH_SIZE + k))
        rows[:, _BATCH_SIZE:] = self._n_points + np.arange(k)
        sigma = 0.1 - 0.095 * np.array(steps) / self._n_steps
        noise = np.zeros((len(steps), _BATCH_SIZE, k), dtype=np.float32)
        noise[..., :-1] = (
            self._rng.standard_normal((len(steps), _BATCH_SIZE, k - 1)) * np.sqrt(k) * sigma[:, None, None]
        )
        return torch.as_tensor(rows, device=self._device), torch.as_tensor(noise, device=self._device)

    def _apply_adam_step(self, step: int) -> None:
        model, (first, second) = self._model, self._moments
        rate = _LEARNING_RATE * min((step + 1) / _WARM_UP_STEPS, (1 - step / self._n_steps) / 0.6, 1)
        rate *= (1 - _BETAS[1] ** (step + 1)) ** 0.5 / (1 - _BETAS[0] ** (step + 1))
        first.lerp_(model.gradient, 1 - _BETAS[0])
        second.lerp_(model.gradient.square_(), 1 - _BETAS[1]).clamp_(min=1e-16)
        model.weights.addcdiv_(first, second.sqrt(), value=-rate)


def _initialize_layer(n_in: int, n_out: int, layer_index: int, rng: np.random.Generator) -> tuple[Array, Array]:
    """Return Xavier-initialised weights and the mask of trainable ones, which excludes the bias unit's inputs."""
    weights, trainable = np.zeros((n_in, n_out)), np.ones((n_in, n_out))
    if (layer_index + 1) % _ENCODER_LAYERS:
        weights[:] = rng.uniform(-1, 1, weights.shape) * np.sqrt(6 / (n_in + n_out))
        weights[-1] = rng.uniform(-0.3, 0.3, n_out)
    if layer_index + 1 < 2 * _ENCODER_LAYERS:
        weights[:, -1], trainable[:, -1] = np.arange(n_in) == n_in - 1, 0
    return weights, trainable


def _compute_residual_weights(covariance: Array) -> Array:
    variances, axes = np.linalg.eigh(covariance)
    floor = 2 * variances[(len(variances) - 1) // 2] + 0.003
    return (axes * (floor / np.maximum(variances, floor))) @ axes.T
