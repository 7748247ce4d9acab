import numpy as np
import pytest
import torch
from scipy import optimize, sparse, stats

from cytostate._methods.archetypes import diffusion_extrema, linear, markers, training
from cytostate._methods.archetypes.network import append_bias_column, build_barycentric_map
from cytostate._numerics.neighbors import find_nearest_neighbors


def sample_triangle(n, seed=0):
    rng = np.random.default_rng(seed)
    return rng.dirichlet(np.ones(3), n) @ np.array([[0, 0], [1, 0], [0.4, 0.9]])


def test_compute_gradient_matches_autograd():
    rng, k, n_dims, n_cells = np.random.default_rng(0), 4, 6, 32
    model = training.Autoencoder(n_dims, k, rng, None)
    model.weights += 0.1 * torch.tensor(rng.standard_normal(len(model.weights))).float() * model.trainable
    batch = torch.tensor(append_bias_column(rng.standard_normal((n_cells + k, n_dims))))
    noise = torch.tensor(0.1 * rng.standard_normal((n_cells, k)) * (np.arange(k) < k - 1)).float()
    metric = torch.tensor(np.cov(rng.standard_normal((n_dims, 20)))).float()
    model.compute_gradient(batch, noise, metric, 2.0)

    a, b, c, d, e, f = layers = [layer.clone().requires_grad_() for layer in model.layers]
    latent = ((batch @ a).relu() @ b).relu() @ c
    coordinates = latent @ torch.tensor(build_barycentric_map(k))
    residuals = (((latent[:n_cells] + noise) @ d).relu() @ e).relu() @ f - batch[:n_cells, :-1]
    hull = (-coordinates[:n_cells]).relu().sum(dim=1).square().mean()
    assert hull > 0
    anchor = (coordinates[n_cells:] - torch.eye(k)).square().mean()
    ((residuals @ metric * residuals).sum(dim=1).mean() + training.HULL_WEIGHT * hull + 2 * anchor).backward()
    expected = torch.cat([layer.grad.ravel() for layer in layers]) * model.trainable
    np.testing.assert_allclose(model.gradient, expected, rtol=1e-3, atol=1e-4)

    network = model.export_network()
    np.testing.assert_allclose(network.compute_coordinates(batch[:, :-1].numpy()), coordinates.detach(), atol=1e-5)
    nearest = linear.compute_linear_affinities(coordinates.detach().numpy().astype(float), np.eye(k))
    np.testing.assert_allclose(network.compute_affinities(batch[:, :-1].numpy()), nearest, atol=1e-5)


def test_fit_linear_archetypes_recovers_vertices_within_hull():
    points = sample_triangle(1500)
    archetypes = linear.fit_linear_archetypes(points, 3, np.random.default_rng(0))
    distances = np.linalg.norm(archetypes[:, None] - np.array([[0, 0], [1, 0], [0.4, 0.9]]), axis=2)
    assert distances.min(axis=0).max() < 0.05
    for archetype in archetypes:
        assert optimize.nnls(np.vstack([points.T, np.ones(len(points))]), np.append(archetype, 1))[1] < 1e-8


def test_find_diffusion_extrema_matches_dense_eigenvectors():
    points = sample_triangle(300)
    weights = diffusion_extrema.build_connected_graph(points, find_nearest_neighbors(points, 10)[0])
    laplacian = np.diag(weights.sum(axis=1)) - weights.toarray()
    expected = [np.abs(np.linalg.eigh(laplacian)[1][:, 1]).argmax()]
    while len(expected) < 4:
        free = np.setdiff1d(np.arange(300), expected)
        expected.append(free[np.abs(np.linalg.eigh(laplacian[np.ix_(free, free)])[1][:, 0]).argmax()])
    assert diffusion_extrema.find_diffusion_extrema(points, weights, 4, tolerance=1e-4).tolist() == expected


def test_find_diffusion_extrema_matches_reference(reference):
    expected = np.load(reference / "expected/aanet/tetra_r2_n2000.npz")
    weights = diffusion_extrema.build_connected_graph(expected["X"], find_nearest_neighbors(expected["X"], 10)[0])
    assert (
        diffusion_extrema.find_diffusion_extrema(expected["X"], weights, 6, 1e-4).tolist()
        == expected["ref_extrema"].tolist()
    )


def test_find_diffusion_extrema_covers_disconnected_clusters():
    points = np.repeat(10 * np.eye(3), 100, axis=0) + np.random.default_rng(0).standard_normal((300, 3))
    weights = diffusion_extrema.build_connected_graph(points, find_nearest_neighbors(points, 10)[0])
    assert sparse.csgraph.connected_components(weights)[0] == 1
    assert sorted(diffusion_extrema.find_diffusion_extrema(points, weights, 3) // 100) == [0, 1, 2]


@pytest.mark.parametrize("shift", [0, -2])
def test_compute_rank_sum_scores_matches_mann_whitney(shift):
    rng = np.random.default_rng(0)
    values = rng.poisson(np.linspace(0.3, 4, 12), (60, 12)) + float(shift)
    inside = np.arange(60) < 22
    scores = markers.compute_rank_sum_scores(sparse.csc_array(values), inside[:, None] * 1.0)[:, 0]
    test = stats.mannwhitneyu(values[inside], values[~inside], use_continuity=False, alternative="greater")
    np.testing.assert_allclose(stats.norm.sf(scores), test.pvalue)
