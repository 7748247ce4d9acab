import sys
import time
import warnings
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import joblib
import psutil
import pytest

import cytostate as cs
from cytostate import _resources
from cytostate._messages import ignore_library_warnings, suppress_user_warnings, warn_user
from cytostate._numerics.parallel import ThreadExecutor

GIB = 2**30


@pytest.fixture
def machine(monkeypatch, tmp_path):
    """A machine with 16 CPUs and 100 GiB free, on which this process uses 1 GiB. Returns its cgroup directory."""
    for name in ("CPUS_PER_TASK", "CPUS_ON_NODE", "MEM_PER_NODE", "MEM_PER_CPU"):
        monkeypatch.delenv(f"SLURM_{name}", raising=False)
    monkeypatch.setattr(joblib, "cpu_count", lambda: 16)
    monkeypatch.setattr(psutil, "virtual_memory", lambda: SimpleNamespace(available=100 * GIB))
    monkeypatch.setattr(psutil.Process, "memory_info", lambda _: SimpleNamespace(rss=GIB))
    monkeypatch.setattr(_resources, "_CGROUP_ROOT", tmp_path)
    monkeypatch.setattr(_resources, "_CGROUP_MEMBERSHIP", tmp_path / "membership")
    return tmp_path


def test_thread_executor_counts_negative_n_jobs_from_available_cpus(machine, monkeypatch):
    assert [ThreadExecutor(n_jobs).n_jobs for n_jobs in (None, -1, -2, -99, 3)] == [16, 16, 15, 1, 3]
    monkeypatch.setenv("SLURM_CPUS_PER_TASK", "4")
    assert [ThreadExecutor(n_jobs).n_jobs for n_jobs in (None, -2)] == [4, 3]
    with pytest.raises(ValueError, match="n_jobs"):
        ThreadExecutor(0)


@pytest.mark.parametrize(
    ("membership", "limits"),
    [
        ("0::/", {"memory.max": 8 * GIB}),
        ("0::/job/step", {"job/step/memory.max": "max", "job/memory.max": 8 * GIB}),
        ("5:cpu:/other\n4:memory:/docker/id", {"memory/memory.limit_in_bytes": 8 * GIB}),
    ],
)
def test_get_available_memory_respects_cgroup_limit(machine, membership, limits):
    assert _resources.get_available_memory() == 100 * GIB
    for name, content in {"membership": membership, **limits}.items():
        (machine / name).parent.mkdir(parents=True, exist_ok=True)
        (machine / name).write_text(f"{content}\n")
    assert _resources.get_available_memory() == 7 * GIB


@pytest.mark.parametrize("variables", [{"MEM_PER_NODE": "4096"}, {"MEM_PER_CPU": "1024", "CPUS_ON_NODE": "4"}])
def test_get_available_memory_respects_slurm_limit(machine, monkeypatch, variables):
    for name, value in variables.items():
        monkeypatch.setenv(f"SLURM_{name}", value)
    assert _resources.get_available_memory() == 3 * GIB


def test_suppress_user_warnings_affects_only_current_thread():
    with suppress_user_warnings():
        warn_user("this thread")  # pytest turns a warning into an error
        with pytest.warns(UserWarning, match="other thread"):
            ThreadPoolExecutor(1).submit(warn_user, "other thread").result()


def test_ignore_library_warnings_restores_filters_after_concurrent_calls():
    def ignore_warning(duration):
        with ignore_library_warnings("from a dependency"):
            time.sleep(duration)  # without a lock, the first call to enter would be the first to exit
            warnings.warn("from a dependency", stacklevel=1)

    expected = list(warnings.filters)
    with ThreadPoolExecutor(2) as executor:
        list(executor.map(ignore_warning, [0.05, 0.1]))
    assert warnings.filters == expected


def test_meta_programs_does_not_change_warning_filters(monkeypatch):
    adata = cs.datasets.tumours(n_tumours=4, n_cells=60, n_genes=400)
    cs.tl.meta_programs(adata, "tumour", n_components=[4], copy=True)  # imports may add filters
    callers = []
    enter_context = warnings.catch_warnings.__enter__

    def record_caller(context):
        callers.append(sys._getframe(1).f_globals["__name__"])
        return enter_context(context)

    monkeypatch.setattr(warnings.catch_warnings, "__enter__", record_caller)
    cs.tl.meta_programs(adata, "tumour", n_components=[4])
    assert not [name for name in callers if name.startswith("cytostate")]
