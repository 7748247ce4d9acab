import json

import anndata as ad
import numpy as np
import pytest
from scipy import sparse

from cytostate._methods.programs import kernels
from cytostate._methods.programs.consensus import Consensus, cluster_by_distance
from cytostate._methods.programs.design import PARTIAL, SHARED, Design
from cytostate._methods.programs.hvg import select_hvg_by_liger
from cytostate._methods.programs.kernels import Factorization
from cytostate._methods.programs.nmf import run_nmf
from cytostate._methods.programs.presence import assign_scope, classify_presence, measure_programs
from cytostate._methods.programs.rank import combine_ranks, estimate_residual_rank
from cytostate._methods.programs.sampling import Strata
from cytostate._methods.programs.scaling import compute_fraction_moments, compute_root_mean_squares, scale_cells
from cytostate._methods.programs.usages import compute_row_squares
from cytostate._numerics.blocks import as_block
from cytostate._numerics.constrained_lstsq import solve_constrained
from cytostate._numerics.row_blocks import RowBlocks


@pytest.fixture(scope="module")
def toy(reference):
    adata = ad.read_h5ad(reference / "data/gmdf_toy_cd8.h5ad")
    counts = adata.X.toarray().astype(float)
    log = np.log2(1 + 1e5 * counts / adata.obs["total_counts"].to_numpy()[:, None])
    rows = {
        name: RowBlocks.from_matrix(x, layout="csr", dtype=np.float64) for name, x in [("counts", counts), ("log", log)]
    }
    return rows, np.repeat(np.arange(6), 100), adata.var_names


def scale_toy(toy, genes):
    rows, datasets, names = toy
    columns = np.full(len(names), -1, dtype=np.int32)
    columns[names.get_indexer(genes)] = np.arange(len(genes))
    factors = (
        1 / compute_root_mean_squares(compute_fraction_moments(rows["log"], datasets))[:, names.get_indexer(genes)]
    )
    return rows["log"].map_concat(scale_cells, np.ascontiguousarray(factors), columns, by_row=[datasets])


def compute_residual_objective(scaled, usages, programs, design):
    value = ((scaled - usages @ programs) ** 2).sum()
    for context, penalty in enumerate(design.penalties):
        block_mask = design.factor_contexts == context
        value += penalty * ((usages[:, block_mask] @ programs[block_mask]) ** 2).sum()
    return value


def compute_gram_objective(scaled, usages, programs, design):
    return (scaled**2).sum() + kernels.compute_loss(usages.T @ usages * design.coupling, usages.T @ scaled, programs)


def run_exact_iteration(scaled, usages, programs, datasets, design):
    """The authors' four steps, each solved exactly."""

    def solve_block(gram, targets, values, block_mask):
        return solve_constrained(
            gram[np.ix_(block_mask, block_mask)],
            targets[:, block_mask] - values[:, ~block_mask] @ gram[~block_mask][:, block_mask],
            kind,
        )

    def update_usages(block_mask):
        cells = design.get_active_mask(design.factor_contexts)[datasets][:, block_mask.argmax()]
        gram = programs @ programs.T * design.coupling
        usages[np.ix_(cells, block_mask)] = solve_block(gram, scaled[cells] @ programs.T, usages[cells], block_mask)

    kind, shared = "nonnegative", design.factor_contexts == SHARED
    contexts = [design.factor_contexts == context for context in range(len(design.penalties))]
    for block_mask in contexts:
        update_usages(block_mask)
    gram, cross, old = usages.T @ usages * design.coupling, scaled.T @ usages, programs.T.copy()
    for block_mask in contexts:
        programs[block_mask] = solve_block(gram, cross, old, block_mask).T
    programs[shared] = solve_block(gram, cross, programs.T, shared).T
    update_usages(shared)


def compute_median_objective(scaled, datasets, design):
    block, cells = as_block(scaled, "csr"), np.arange(len(datasets))
    runs = [
        run_nmf(block, compute_row_squares(block), cells, datasets, design, np.random.default_rng(s)) for s in range(7)
    ]
    return np.median([run.objective for run in runs])


def test_select_hvg_by_liger_matches_reference(reference, toy):
    rows, datasets, names = toy
    for key, expected in json.loads((reference / "expected/gmdf/toy_selected_genes.json").read_text()).items():
        values, rule, threshold = key.split("_")
        moments = compute_fraction_moments(rows[values], datasets)
        genes = select_hvg_by_liger(rows[values], datasets, moments, float(threshold), in_all=rule == "intersection")
        assert set(names[genes]) == set(expected), key


@pytest.mark.parametrize("name", ["toy_patient", "toy_overlap"])
def test_scaling_objective_and_updates_match_reference(reference, toy, name):
    stored, datasets = dict(np.load(reference / f"expected/gmdf/{name}.npz")), toy[1]
    design = Design(stored["a"].astype(bool), stored["owner"], stored["lam"])
    scaled = scale_toy(toy, stored["genes"]).toarray()
    np.testing.assert_allclose(scaled.sum(axis=0), stored["x_colsum"], rtol=1e-9)
    np.testing.assert_allclose((scaled**2).sum(), stored["x_sumsq"], rtol=1e-9)
    usages, programs, trace = stored["U_init"].copy(), stored["F_init"].copy(), []
    for _ in stored["objective"]:
        run_exact_iteration(scaled, usages, programs, datasets, design)
        trace.append(compute_gram_objective(scaled, usages, programs, design))
    np.testing.assert_allclose(trace, stored["objective"], rtol=1e-9)
    np.testing.assert_allclose(programs, stored["F_final"], atol=1e-6 * stored["F_final"].max())
    np.testing.assert_allclose(usages, stored["U_final"], atol=1e-6 * stored["U_final"].max())
    assert compute_median_objective(scaled, datasets, design) <= stored["objective"][-1]


@pytest.mark.parametrize(("name", "n_shared", "n_specific"), [("sim_two_cohorts", 4, 2), ("sim_nested", 5, 1)])
def test_run_nmf_attains_reference_objective(reference, name, n_shared, n_specific):
    stored = np.load(reference / f"expected/gmdf/{name}.npz")
    counts, datasets, n_contexts = stored["counts"].astype(float), stored["dataset"], stored["a"].shape[1]
    scales = compute_root_mean_squares(compute_fraction_moments(RowBlocks.from_matrix(counts, layout="csr"), datasets))
    scaled = counts / counts.sum(axis=1, keepdims=True) / np.where(scales > 0, scales, np.inf)[datasets]
    factor_contexts = np.repeat(np.arange(-1, n_contexts), [n_shared] + [n_specific] * n_contexts)
    design = Design(stored["a"].astype(bool), factor_contexts, np.ones(n_contexts))
    objective = compute_median_objective(scaled[:, (scales > 0).all(axis=0)], datasets, design)
    assert objective <= 1.002 * np.median(stored["ref_objective"])


@pytest.mark.parametrize("n_shared", [2, 19])  # one vector of programs, and more
def test_run_iteration_with_many_sweeps_matches_exact_updates(n_shared):
    rng = np.random.default_rng(0)
    datasets = rng.integers(3, size=200)
    factor_contexts = np.repeat([-1, 0, 1], [n_shared, 2, 1])
    design = Design(np.array([[1, 0], [0, 1], [0, 0]], dtype=bool), factor_contexts, np.array([0.5, 2.0]))
    block = as_block(sparse.random_array((200, 70), density=0.4, rng=rng))
    usages = 0.1 * rng.random((200, len(factor_contexts))) * design.get_active_mask(factor_contexts)[datasets]
    programs = 0.1 * rng.random((len(factor_contexts), 70))
    state = Factorization(block, np.arange(200), datasets, design)
    state.programs[:, :70] = programs
    group_factors = np.repeat(state.group_factors, state.batch_counts, axis=0)
    state.usages[:] = np.pad(usages, ((0, 1), (0, 1)))[state.cells[:, None], group_factors[:, :, None]]

    loss = state.run_iteration(*state.get_blockwise_orders(first=True, sweeps=500))
    shared_usages = usages[:, :n_shared].copy()
    run_exact_iteration(block.toarray(), usages, programs, datasets, design)
    usages[:, :n_shared] = shared_usages  # the kernels update these at the start of the next pass
    np.testing.assert_allclose(state.programs[:, :70], programs, atol=1e-4)
    expected = compute_residual_objective(block.toarray(), usages, programs, design)
    np.testing.assert_allclose(compute_row_squares(block).sum() + loss, expected, rtol=1e-5)


def test_draw_cells_balances_samples_and_caps_datasets():
    samples = np.repeat(np.arange(5), [1000, 300, 10, 50, 50])
    cells = Strata(np.array([0, 0, 0, 1, 1])[samples], samples).draw_cells(208, np.random.default_rng(0))
    assert np.bincount(samples[cells]).tolist() == [100, 100, 8, 40, 40]
    assert len(np.unique(cells)) == len(cells)


def test_scale_cells_accepts_block_without_selected_cells():
    counts = sparse.random_array((2000, 12), density=0.9, rng=np.random.default_rng(0))
    datasets, rows = np.zeros(2000, dtype=np.int64), RowBlocks.from_matrix(counts)
    pool_datasets = np.where(np.arange(2000) < 5, datasets, -1)
    scaled = rows.map_concat(scale_cells, np.ones((1, 12)), np.arange(12, dtype=np.int32), by_row=[pool_datasets])
    np.testing.assert_allclose(scaled.sum(axis=1), np.ones(5), rtol=1e-6)


def test_measure_programs_matches_mean_gene_correlation():
    rng = np.random.default_rng(0)
    values = rng.poisson(rng.gamma(1, size=(300, 1)) * np.arange(40) / 10).astype(np.float32)
    programs, flat = np.column_stack([np.arange(40.0), np.arange(40.0, 0, -1)]), np.ones(40)
    measures = measure_programs(as_block(values, "csr"), [np.arange(300)], programs, flat, flat[None])
    (correlation, weak), (unique, weak_unique), (level, _) = measures[:, 0]
    assert unique == correlation
    assert weak_unique < 0.2 * weak  # the weak genes follow the same factor
    np.testing.assert_allclose(correlation, np.corrcoef(values[:, 30:].T)[np.triu_indices(10, 1)].mean(), rtol=1e-5)
    np.testing.assert_allclose(level, np.sqrt(np.mean(values[:, 30:].sum(axis=1) ** 2)), rtol=1e-5)


@pytest.mark.parametrize(
    ("correlation", "level", "sizes", "scope"),
    [
        ([0.4, 0.3, 0.2], [1, 1, 1], [500, 500, 500], SHARED),
        ([0.4, 0.3, 0.0], [1, 1, 1], [500, 500, 5], SHARED),
        ([0.4, 0.3, 0.0], [1, 1, 1], [500, 500, 500], 0),
        ([0.4, 0.3, 0.3], [1, 1, 0.1], [500, 500, 500], 0),
        ([0.0, 0.0, 0.0], [0.1, 0.1, 1], [500, 500, 500], 1),
        ([0.4, 0.0, 0.3], [1, 1, 1], [500, 500, 500], PARTIAL),
    ],
)
def test_assign_scope_follows_presence(correlation, level, sizes, scope):
    design = Design(np.array([[1, 0], [1, 0], [0, 1]], dtype=bool), np.array([-1, 0, 1]), np.ones(2))
    measures = np.array([correlation, correlation, level], dtype=float)[..., None]
    presence = classify_presence(measures, np.array(sizes)[:, None], 2000)
    assert presence.confirmed[0]
    assert assign_scope(presence, 0, SHARED, design) == scope


@pytest.mark.parametrize(("others", "scope"), [(0.04, SHARED), (0.0, 0)])
def test_assign_scope_pools_datasets_too_small_to_decide(others, scope):
    design = Design(np.eye(60, dtype=bool), np.array([SHARED]), np.ones(60))
    correlation, sizes = np.append(0.06, np.full(59, others)), np.append(2000, np.full(59, 20))
    presence = classify_presence(np.array([correlation, correlation, np.ones(60)])[..., None], sizes[:, None], 2000)
    assert presence.decided[:, 0].tolist() == [True] + [False] * 59
    assert assign_scope(presence, 0, SHARED, design) == scope


def test_cluster_by_distance_matches_reference_partition(reference):
    stored = np.load(reference / "expected/gmdf/consensus_case.npz")
    programs = stored["W_runs"].reshape(-1, stored["W_runs"].shape[-1]).T
    expected = {tuple(np.flatnonzero(stored["cluster"] == label)) for label in stored["Wf_cluster"]}
    assert {tuple(members) for members in cluster_by_distance(programs)} == expected


@pytest.mark.parametrize(("rank", "n_explained"), [(0, 0), (8, 0), (8, 5), (8, 8)])
def test_estimate_residual_rank_ignores_noise_dataset_means_and_usages(rank, n_explained):
    rng, datasets = np.random.default_rng(0), np.arange(600) % 12
    values = rng.normal(size=(600, 300)) + 3 * rng.normal(size=(12, 300))[datasets]
    usages = rng.normal(size=(600, rank))
    rows = RowBlocks.from_matrix(values + 0.3 * usages @ rng.normal(size=(rank, 300)), layout="csr")
    assert estimate_residual_rank(rows, datasets, usages[:, :n_explained], rng) == rank - n_explained


def build_consensus(programs, support):
    count = len(support)
    flags, measures = np.zeros(count, dtype=bool), np.zeros((3, 1, count))
    return Consensus(programs, np.full(count, SHARED), flags, np.array(support), measures, measures[0])


@pytest.mark.parametrize(("subtype_support", "expected_genes"), [(0.6, [0, 2]), (1.0, [0, 1, 2])])
def test_combine_ranks_requires_more_support_for_nested_programs(subtype_support, expected_genes):
    # Gene 0 marks an abundant type, gene 1 a subtype of it, and gene 2 a separate rare type.
    values = np.repeat([[1.0, 0, 0], [1, 1, 0], [0, 0, 1]], [80, 10, 10], axis=0)
    low, high = build_consensus(np.eye(3)[:, :1], [1.0]), build_consensus(np.eye(3), [1.0, subtype_support, 0.6])
    combined = combine_ranks(low, high, RowBlocks.from_matrix(values, layout="csr"))
    assert combined.programs.argmax(axis=0).tolist() == expected_genes


def test_run_nmf_stays_finite_with_more_factors_than_genes():
    block = as_block(np.random.default_rng(0).poisson(5, (300, 10)), "csr")
    design = Design(np.eye(3, dtype=bool), np.repeat([SHARED, 0, 1, 2], [15, 5, 5, 5]), np.ones(3), tolerance=0)
    for rng in np.random.default_rng(0).spawn(5):
        run = run_nmf(block, compute_row_squares(block), np.arange(300), np.arange(300) % 3, design, rng)
        assert np.isfinite(run.objective)
        assert np.isfinite(run.programs).all()
