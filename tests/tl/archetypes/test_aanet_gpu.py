import numpy as np
import pytest
import torch

import cytostate as cs
from cytostate._numerics.matching import match_columns
from helpers import round_trip

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA GPU")


@pytest.mark.parametrize("n_archetypes", [4, None])
def test_aanet_gpu_fit_matches_cpu_and_projects_on_cpu(n_archetypes, tmp_path):
    adata = cs.datasets.curved_simplex(3000, 4, n_features=10, noise=0.02)
    on_cpu = cs.tl.aanet(adata, n_archetypes, use_rep="X", copy=True)
    torch.cuda.reset_peak_memory_stats()
    cs.tl.aanet(adata, n_archetypes, use_rep="X", device="cuda")
    assert torch.cuda.max_memory_allocated() > 100_000
    assert adata.obsm["X_aanet"].shape == (3000, 4)
    assert match_columns(on_cpu.obsm["X_aanet"], adata.obsm["X_aanet"])[1].min() > 0.99
    new = cs.datasets.curved_simplex(3000, 4, n_features=10, noise=0.02)
    cs.tl.project(new, round_trip(adata, tmp_path), "aanet")
    np.testing.assert_allclose(new.obsm["X_aanet"], adata.obsm["X_aanet"], atol=1e-3)
