"""Input beyond a limit of docs/limits.md raises an error that states the limit."""

from types import SimpleNamespace

import numpy as np
import pandas as pd
import psutil
import pytest
from anndata import AnnData

import cytostate as cs
from calls import CALLS, prepare_input
from helpers import assert_same


@pytest.fixture(scope="module")
def large_adata():
    """Data with enough cells, genes and labels to exceed each limit."""
    n = 2100
    obs = pd.DataFrame({"each": np.arange(n).clip(40), "some": np.arange(n).clip(1500), "two": np.arange(n) % 2})
    obs = obs.astype("category")
    rng = np.random.default_rng(0)
    counts = rng.integers(4, size=(n, n)).astype(np.float32)
    return AnnData(counts, obs=obs.rename(index=str), obsm={"spatial": rng.random((n, 2))})


@pytest.mark.parametrize(
    ("limit", "call"),
    [
        (500, lambda data: cs.tl.titan(data, 501)),
        (500, lambda data: cs.tl.gmdf(data, "two", n_shared=501)),
        (500, lambda data: cs.tl.meta_programs(data, "two", n_components=501, min_cells=3000)),
        (500, lambda data: cs.tl.from_loadings(data, data.to_df().T.iloc[:, :501])),
        (50, lambda data: cs.tl.aanet(data, 51, n_pcs=60)),
        (100, lambda data: cs.tl.xdec(data, 101)),
        (500, lambda data: cs.pp.magic(data, n_pcs=501)),
        (500, lambda data: cs.tl.aanet(data, 3, n_pcs=501)),
        (2000, lambda data: cs.tl.aanet(data, 3, batch_key="each")),
        (2000, lambda data: cs.tl.gmdf(data, "each")),
        (2500, lambda data: cs.tl.gmdf(data, "some")),
        (5000, lambda data: cs.tl.titan(data, 3, spatial_key="spatial", n_regions=5001)),
        (1000, lambda data: cs.pp.magic(data, t=1001)),
        (1000, lambda data: cs.tl.dremi(data, "0", "1", n_bins=1001)),
        (2000, lambda data: cs.pp.normalize_markers(data)),
        (50, lambda data: cs.tl.ccd_cmd(data, list(data.var_names[:51]))),
        (200, lambda data: cs.tl.markers(data, "some", sample_key="two")),
        (250, lambda data: cs.tl.ripley(data, "some")),
        (10_000, lambda data: cs.tl.smooth_labels(data, "two", n_neighbors=10_001)),
        (10_000, lambda data: cs.tl.ripley(data, "two", n_radii=10_001)),
        (100, lambda data: cs.get.by_sample(data, "some", "two")),
        (10_000, lambda data: cs.tl.xdec(data, 3, n_bootstrap=10_001)),
    ],
)
def test_call_beyond_limit_raises_and_names_limit(large_adata, limit, call):
    with pytest.raises(ValueError, match=rf"\b({limit}|{limit:,})\b"):
        call(large_adata)
    assert not large_adata.uns


@pytest.mark.parametrize("name", ["clr", "magic", "pseudobulk", "xdec", "normalize_markers", "smooth_labels"])
def test_result_beyond_available_memory_raises(name, monkeypatch):
    data, before = prepare_input(name), prepare_input(name)
    monkeypatch.setattr(psutil, "virtual_memory", lambda: SimpleNamespace(available=100))
    with pytest.raises(MemoryError, match="GB"):
        CALLS[name](data)
    assert_same(data, before)
