"""The same results from memory, from a backed file, from a Dask array and on a cluster."""

import _thread
import os
import signal
import threading
import time
from functools import cache

import anndata as ad
import numpy as np
import pytest

import cytostate as cs
from helpers import assert_same, to_dense

distributed = pytest.importorskip("distributed")


@cache
def simulate_input(kind):
    if kind == "tissue":
        return cs.datasets.tissue(3000)
    cells = cs.datasets.tumours(4, 550, n_genes=350, patient_effect=0.1)
    del cells.obsm["true_activity"]
    if kind == "dense":
        cells.X = cells.X.toarray()
    return cells


@cache
def get_topic_model():
    return cs.tl.titan(simulate_input("sparse")[:500].copy(), 4, copy=True)


def run_expression_tools(data):
    mask = np.arange(data.n_obs) % 50 > 0
    cs.pp.clr(data)
    cs.tl.titan(data, 4, mask_obs=mask, n_passes=8)
    cs.tl.gmdf(data, "group", n_shared=3, n_specific=1, n_runs=3, n_top_genes=200)
    cs.tl.aanet(data, 3, model="linear")
    cs.tl.project(data, get_topic_model(), "titan", key_added="projected")
    cs.tl.overall_expression(data, {"s": list(data.var_names[:20])})
    return {"pooled": cs.pp.pseudobulk(data, "tumour").X, "clr": data.layers["clr"], **data.obsm, **data.varm}


def run_imaging_tools(data):
    cs.pp.normalize_markers(data)
    cs.tl.mpi(data)
    cs.tl.ccd_cmd(data, groupby="sample")
    return {"normalized": data.layers["markers_normalized"], "mpi": data.obs["mpi"], **data.obsm}


def run_tools(kind, data):
    results = (run_imaging_tools if kind == "tissue" else run_expression_tools)(data)
    del results["cytostate_checksums"]  # a lazy layer has none, since they would force its computation
    return {name: to_dense(value.compute() if hasattr(value, "compute") else value) for name, value in results.items()}


@cache
def get_in_memory_results(kind):
    return run_tools(kind, simulate_input(kind).copy())


def open_lazily(kind, directory):
    simulate_input(kind).write_zarr(directory / "data.zarr", chunks=None if kind == "sparse" else (700, 200))
    return ad.experimental.read_lazy(directory / "data.zarr")


@pytest.fixture
def cluster():
    options = {"threads_per_worker": 1, "host": "127.0.0.1", "dashboard_address": "127.0.0.1:0", "silence_logs": 50}
    with distributed.LocalCluster(n_workers=2, **options) as workers, distributed.Client(workers) as client:
        yield client


for_input_kinds = pytest.mark.parametrize("kind", ["sparse", "dense", "tissue"])


@for_input_kinds
def test_backed_input_matches_in_memory(kind, tmp_path):
    simulate_input(kind).write_h5ad(tmp_path / "data.h5ad")
    assert_same(
        run_tools(kind, ad.read_h5ad(tmp_path / "data.h5ad", backed="r")),
        get_in_memory_results(kind),
        rtol=1e-6,
        atol=1e-6,
    )


@for_input_kinds
def test_dask_input_matches_in_memory(kind, tmp_path):
    assert_same(run_tools(kind, open_lazily(kind, tmp_path)), get_in_memory_results(kind), rtol=1e-6, atol=1e-6)


@pytest.mark.filterwarnings("ignore:Gene categories were not checked")  # simulated genes have no symbols
def test_stored_results_are_readable_from_lazy_object(tmp_path):
    fitted = get_topic_model().copy()
    for tool in (cs.tl.annotate, cs.tl.assign, cs.tl.to_obs):
        tool(fitted, "titan")
    fitted.write_zarr(tmp_path / "fitted.zarr")
    data = ad.experimental.read_lazy(tmp_path / "fitted.zarr")
    cs.tl.project(data, data, "titan", key_added="again")
    cs.tl.rename(data, "titan", list("abcd"))
    assert list(data.uns["titan_annotate"]["table"]["component"]) == list("abcd")
    assert_same(cs.get.weights(data, "titan").to_numpy(), fitted.obsm["X_titan"])
    cs.tl.project(data, data, "titan", key_added="again")
    obs = cs.get.as_anndata(data, "again").obs
    assert "a" in set(obs["titan"])
    assert_same(obs["titan_a"], fitted.obs["titan_Topic_1"])


def test_cluster_matches_in_memory_after_worker_loss(cluster, tmp_path, monkeypatch):
    from cytostate._data.dask_arrays import DaskExecutor

    expected = {kind: get_in_memory_results(kind) for kind in ("sparse", "tissue")}
    for kind in expected:
        assert_same(run_tools(kind, open_lazily(kind, tmp_path / kind)), expected[kind], rtol=1e-6, atol=1e-6)

    data, passes, run_tasks = open_lazily("sparse", tmp_path), [], DaskExecutor.run_sum
    in_memory = cs.tl.titan(simulate_input("sparse"), 4, copy=True)

    def run_and_kill_worker(self, step, tasks):
        passes.append(step)
        if len(passes) == 25:
            worker = max(cluster.has_what().items(), key=lambda item: len(item[1]))[0]
            cluster.run(lambda: threading.Timer(0.01, os._exit, [1]).start(), workers=[worker])
            time.sleep(0.1)
        return run_tasks(self, step, tasks)

    before = set(cluster.nthreads())
    monkeypatch.setattr(DaskExecutor, "run_sum", run_and_kill_worker)
    cs.tl.titan(data, 4)
    assert len(passes) > 30
    assert before - set(cluster.nthreads())
    assert_same(data.obsm["X_titan"], in_memory.obsm["X_titan"], rtol=1e-6, atol=1e-6)


def test_dask_executor_groups_blocks_and_preserves_their_order(monkeypatch):
    import dask

    from cytostate._data import dask_arrays
    from cytostate._data.dask_arrays import DaskExecutor
    from cytostate._methods.topics.tokens import pack_rows, unpack_tokens
    from cytostate._numerics.parallel import ThreadExecutor
    from cytostate._numerics.row_blocks import RowBlocks
    from cytostate._numerics.sparse_matmul import multiply_transposed_block

    matrix = simulate_input("sparse").X[:1000]
    slices = [slice(start, start + 10) for start in range(0, 1000, 10)]
    options = {"host": "127.0.0.1", "dashboard_address": "127.0.0.1:0", "scheduler_kwargs": {"dashboard": False}}
    with distributed.Client(processes=False, protocol="tcp", n_workers=1, threads_per_worker=1, **options) as client:
        executor = DaskExecutor(client)
        handles = executor.persist_blocks([dask.delayed(matrix[rows]) for rows in slices])
        tokens = pack_rows(RowBlocks(matrix.shape, slices, handles, executor))
        assert len({handle.future.key for handle in handles}) == 4
        assert len({handle.future.key for handle in tokens.handles}) == 4 < len(tokens.handles)
        assert_same(tokens.map_concat(unpack_tokens).toarray(), matrix.toarray())

        # Sums merge over several levels of tasks, and equal those of threads exactly.
        weights = np.random.default_rng(0).standard_normal((1000, 2))
        local = RowBlocks(matrix.shape, slices, [matrix[rows] for rows in slices], ThreadExecutor(2))
        monkeypatch.setattr(dask_arrays, "_SUMS_PER_MERGE", 2)
        actual, expected = (
            rows.map_sum(multiply_transposed_block, by_row=[weights])
            for rows in (RowBlocks(matrix.shape, slices, handles, executor), local)
        )
        np.testing.assert_array_equal(actual, expected)


@pytest.fixture
def sigint_handler():
    """Install the default handler, since a background process of a shell ignores SIGINT."""
    previous_handler = signal.signal(signal.SIGINT, signal.default_int_handler)
    yield
    signal.signal(signal.SIGINT, previous_handler)


@pytest.mark.usefixtures("sigint_handler")
def test_keyboard_interrupt_leaves_object_unchanged():
    data = simulate_input("sparse").copy()
    threading.Timer(0.3, _thread.interrupt_main).start()
    with pytest.raises(KeyboardInterrupt):
        cs.tl.titan(data, 20, n_passes=50_000)
    assert_same(data, simulate_input("sparse"))
