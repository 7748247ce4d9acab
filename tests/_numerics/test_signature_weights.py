import numpy as np

from cytostate._numerics.signatures import assign_expression_bins, build_control_weights


def test_control_weights_equal_mean_over_random_controls():
    rng = np.random.default_rng(0)
    levels, genes = rng.random(40), np.array([0, 3, 4, 17, 30])
    bins = assign_expression_bins(levels, 4)
    assert np.bincount(bins).tolist() == [10] * 4
    control_frequency = np.zeros(40)
    for _ in range(2000):
        for label, count in enumerate(np.bincount(bins[genes])):
            control_frequency[rng.choice(np.flatnonzero(bins == label), count, replace=False)] += 1 / 2000
    expected = (np.isin(np.arange(40), genes) - control_frequency) / len(genes)
    np.testing.assert_allclose(build_control_weights([genes], levels, 4)[:, 0], expected, atol=0.008)


def test_assign_expression_bins_puts_equal_levels_in_one_bin():
    assert len(set(assign_expression_bins(np.r_[np.zeros(30), np.arange(1, 11)], 10)[:30])) == 1
