"""Calls from several threads, in a forked child, and from an install that cannot be written to."""

import multiprocessing
import os
import shutil
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from functools import cache
from pathlib import Path

import pytest
from threadpoolctl import ThreadpoolController, threadpool_limits

import cytostate as cs
from calls import CALLS, prepare_input
from cytostate._numerics.parallel import ThreadExecutor, limit_blas_threads
from helpers import assert_same


def run_call(name):
    if name == "network":
        return cs.tl.aanet(cs.datasets.curved_simplex(100, 3), 3, model="network", copy=True, n_jobs=2)
    return CALLS[name](prepare_input(name), copy=True, n_jobs=2)


NAMES = ["network", "magic", "aanet", "xdec", "titan", "gmdf", "ccd_cmd", "ripley"]
get_serial_result = cache(run_call)


def test_concurrent_calls_match_serial_calls():
    names = [name for name in NAMES for _ in range(2)]
    with ThreadPoolExecutor(4) as pool:
        for name, result in zip(names, list(pool.map(run_call, names)), strict=True):
            assert_same(result, get_serial_result(name), name)


@pytest.fixture
def two_blas_threads():
    import scipy.linalg  # noqa: F401  loads SciPy's BLAS

    with threadpool_limits(2, user_api="blas"):
        yield


@pytest.mark.usefixtures("two_blas_threads")
def test_blas_limit_applies_until_last_call_exits():
    with limit_blas_threads():
        libraries = ThreadpoolController().select(user_api="blas")

    def get_thread_counts(_=None):
        return [info["num_threads"] for info in libraries.info()]

    def run_second_call():
        with limit_blas_threads():
            entered.set()
            first_exited.wait(30)
            return [get_thread_counts(), *ThreadExecutor(2).map(get_thread_counts, range(2))]

    before, entered, first_exited = get_thread_counts(), threading.Event(), threading.Event()
    with ThreadPoolExecutor(1) as pool:
        with limit_blas_threads():
            later = pool.submit(run_second_call)
            entered.wait(30)
        first_exited.set()
        assert later.result() == [[1] * len(before)] * 3
    assert get_thread_counts() == before


def check_all_calls():
    for name in NAMES:
        assert_same(run_call(name), get_serial_result(name), name)


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux forks safely")
@pytest.mark.filterwarnings("ignore:.*use of fork:DeprecationWarning")
def test_calls_in_forked_child_match_parent():
    for name in NAMES:
        get_serial_result(name)
    child = multiprocessing.get_context("fork").Process(target=check_all_calls)
    child.start()
    child.join(300)
    child.kill()
    assert child.exitcode == 0


def test_read_only_install_runs_without_numba_cache(tmp_path):
    # Permissions do not restrict root, so a regular file occupies the path of each cache directory.
    package = tmp_path / "cytostate"
    shutil.copytree(Path(cs.__file__).parent, package, ignore=shutil.ignore_patterns("__pycache__"))
    for directory in list(package.rglob("__init__.py")):
        (directory.parent / "__pycache__").touch()
    (blocked := tmp_path / "home").touch()
    environment = {name: value for name, value in os.environ.items() if name != "NUMBA_CACHE_DIR"}
    environment |= {"PYTHONPATH": str(tmp_path), "HOME": str(blocked), "XDG_CACHE_HOME": str(blocked)}
    code = "import cytostate as cs; print(cs.__file__, cs.pp.pseudobulk(cs.datasets.tumours(2, 5), 'tumour').n_obs)"
    process = subprocess.run([sys.executable, "-Werror", "-c", code], env=environment, capture_output=True, text=True)
    assert process.stdout.split() == [str(package / "__init__.py"), "2"], process.stderr
    assert not list(tmp_path.rglob("*.nbi"))
