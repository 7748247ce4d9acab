import numpy as np
from hypothesis import given
from hypothesis import strategies as st
from scipy.optimize import nnls

from cytostate._numerics.constrained_lstsq import solve_constrained
from helpers import few_examples


@few_examples
@given(
    seed=st.integers(0, 1000),
    k=st.integers(1, 70),
    n_features=st.integers(1, 90),
    constraint=st.sampled_from(["nonnegative", "box", "simplex"]),
    scale=st.sampled_from([1e-6, 1.0, 1e6]),
)
def test_solve_constrained_satisfies_kkt_conditions(seed, k, n_features, constraint, scale):
    rng = np.random.default_rng(seed)
    basis = scale * rng.random((k, n_features))
    observed = rng.normal(0.3, 0.6, (20, k)) @ basis + scale * rng.normal(size=(20, n_features))
    gram, targets = basis @ basis.T, observed @ basis.T
    x = solve_constrained(gram, targets, constraint)
    gradient = (x @ gram - targets) / np.abs(targets).max()
    assert x.min() >= 0
    if constraint == "simplex":
        np.testing.assert_allclose(x.sum(axis=1), 1, atol=1e-12)
        gradient -= (gradient * x).sum(axis=1, keepdims=True)
    upper = 1 if constraint == "box" else np.inf
    assert x.max() <= upper
    assert gradient[x < upper].min(initial=0) > -1e-6
    assert gradient[x > 0].max(initial=0) < 1e-6


def test_solve_constrained_matches_nnls_for_any_initial_value():
    rng = np.random.default_rng(0)
    basis, observed = rng.random((6, 30)), rng.normal(1, 2, (50, 30))
    expected = [nnls(basis.T, row)[0] for row in observed]
    for start in (None, np.zeros((50, 6)), rng.random((50, 6))):
        actual = solve_constrained(basis @ basis.T, observed @ basis.T, "nonnegative", initial=start)
        np.testing.assert_allclose(actual, expected, atol=1e-9)
