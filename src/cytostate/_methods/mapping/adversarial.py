"""Adversarial alignment of two point clouds, after scMMGAN (Amodio et al. 2022).

Each generator is residual and is initialized to the identity, which preserves the correspondence of states. No layer
uses batch statistics, so a trained generator transforms each spot independently.
"""

from collections.abc import Sequence
from itertools import pairwise

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from cytostate._messages import track_progress
from cytostate._numerics.blocks import Array
from cytostate._numerics.torch_threads import limit_torch_threads

_GENERATOR_WIDTHS, _DISCRIMINATOR_WIDTHS = (64, 128), (128, 64)
_BATCH_SIZE = 128
_LEARNING_RATE = 1e-4
_CYCLE_WEIGHT, _GEOMETRY_WEIGHT = 1.0, 10.0


class _PairedNetworks:
    """One multilayer perceptron per direction, stacked for batched matrix products."""

    def __init__(self, widths: Sequence[int], rng: np.random.Generator, *, zero_output: bool = False) -> None:
        weights = [rng.normal(0, np.sqrt(1 / a), (2, a, b)).astype(np.float32) for a, b in pairwise(widths)]
        if zero_output:
            weights[-1][:] = 0
        self.layers = [
            (torch.tensor(w, requires_grad=True), torch.zeros(2, 1, w.shape[2], dtype=torch.float32).requires_grad_())
            for w in weights
        ]
        self.parameters = [tensor for layer in self.layers for tensor in layer]
        self._optimizer = torch.optim.Adam(self.parameters, lr=_LEARNING_RATE, betas=(0.5, 0.999), fused=True)

    def __call__(self, x: Tensor) -> Tensor:
        for layer_index, (weight, bias) in enumerate(self.layers):
            x = torch.baddbmm(bias, functional.leaky_relu(x, 0.2) if layer_index else x, weight)
        return x

    def minimize_loss(self, loss: Tensor) -> None:
        self._optimizer.zero_grad()
        loss.backward(inputs=self.parameters)
        self._optimizer.step()


@limit_torch_threads()
def align_adversarially(spots: Array, cells: Array, n_steps: int, rng: np.random.Generator) -> Array:
    """Transform `spots` (n_spots, n_dims) towards the distribution of `cells` (n_cells, n_dims), as float32."""
    scale = float(cells.std())
    clouds = [(cloud / scale).astype(np.float32) for cloud in (spots, cells)]
    width = spots.shape[1]
    generator, discriminator = (
        _PairedNetworks([width, *_GENERATOR_WIDTHS, width], rng, zero_output=True),
        _PairedNetworks([width, *_DISCRIMINATOR_WIDTHS, 1], rng),
    )
    with torch.enable_grad():
        for _ in track_progress(range(n_steps), "Aligning spots"):
            real = torch.from_numpy(np.stack([cloud[rng.integers(len(cloud), size=_BATCH_SIZE)] for cloud in clouds]))
            generated = real + generator(real)
            fake = generated.flip(0)  # pair each generated batch with its target domain
            cycle_loss = functional.mse_loss((fake + generator(fake)).flip(0), real)
            geometry_loss = (_compute_transitions(generated) - _compute_transitions(real)).square().sum(dim=2).mean()
            adversarial_loss = functional.softplus(-discriminator(fake)).mean()
            generator.minimize_loss(adversarial_loss + _CYCLE_WEIGHT * cycle_loss + _GEOMETRY_WEIGHT * geometry_loss)
            discriminator.minimize_loss(
                (functional.softplus(-discriminator(real)) + functional.softplus(discriminator(fake.detach()))).mean()
            )
    with torch.no_grad():
        chunks = torch.from_numpy(clouds[0]).split(2**14)
        return scale * torch.cat([x + generator(x.expand(2, -1, -1))[0] for x in chunks]).numpy()


def _compute_transitions(points: Tensor) -> Tensor:
    """Return diffusion transition matrices of `points` (2, batch_size, n_dims), with shape (2, batch_size, batch_size).

    Unlike their eigenvectors, these have no sign or order ambiguity.
    """
    squared_norms = points.square().sum(dim=2, keepdim=True)
    squared_distances = (squared_norms + squared_norms.mT - 2 * points @ points.mT).clamp(min=0)
    bandwidth = squared_distances.detach().topk(_BATCH_SIZE // 10, largest=False).values[..., -1:] + 1e-3
    affinity = functional.relu(1 - squared_distances / bandwidth)
    return affinity / affinity.sum(dim=2, keepdim=True).clamp(min=1e-6)
