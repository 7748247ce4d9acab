"""Benchmark cases, isolated peer environments, and the measurement of time and memory."""

import gc
import hashlib
import os
import pickle
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import partial, update_wrapper
from pathlib import Path

ROOT = Path(__file__).parent.parent


@dataclass
class IsolatedPeer:
    """A peer that runs in an environment of its own: ``function(*args)`` from ``benchmarks/peers/<module>.py``.

    Arguments and answer are pickled, so use built-in and NumPy types only.
    Only the call is timed, not imports or transfer.
    """

    requirements: Sequence[str]
    module: str
    function: str
    args: tuple = ()

    def measure_in_subprocess(self):
        python = get_peer_python(self.requirements)
        with tempfile.TemporaryDirectory() as directory:
            exchange_file = Path(directory, "exchange.pickle")
            exchange_file.write_bytes(pickle.dumps((self.module, self.function, self.args)))
            subprocess.run([python, "-m", "benchmarks.harness", exchange_file], check=True, cwd=ROOT)
            return pickle.loads(exchange_file.read_bytes())


@dataclass
class Benchmark:
    """Our public call and a peer's, on the same input. Each returns its answer, which `quality` scores."""

    function: str
    input: str
    ours: Callable
    peer_name: str
    peer: Callable | IsolatedPeer
    metric: str = ""
    quality: Callable | None = None
    peer_quality: Callable | None = None  # if the peer's answer has another form


@dataclass
class Registry:
    cases: dict = field(default_factory=dict)

    def __call__(self, build):
        """Register a function that builds a `Benchmark`, as ``<its module>.<its name>``."""
        self.cases[f"{build.__module__.rsplit('.', 1)[-1]}.{build.__name__}"] = build
        return build

    def sized(self, *sizes):
        """Register a function that builds a `Benchmark` for a number of cells, once for each number."""

        def register_sizes(build):
            for n_cells in sizes:
                sized = update_wrapper(partial(build, n_cells), build)
                sized.__name__ += f"_{n_cells // 1000}k" if len(sizes) > 1 else ""
                self(sized)
            return build

        return register_sizes


case = Registry()


def get_reference_path(name):
    """Return the path of a reference file, such as "data/pbmc3k.h5ad"."""
    if "CYTOSTATE_REFERENCE_DATA" not in os.environ:
        sys.exit("This case needs CYTOSTATE_REFERENCE_DATA.")
    return Path(os.environ["CYTOSTATE_REFERENCE_DATA"], name)


def get_peer_python(requirements):
    """Return the interpreter of a cached environment with these requirements."""
    name = hashlib.sha256(" ".join(requirements).encode()).hexdigest()[:12]
    directory = Path.home() / ".cache" / "cytostate-benchmarks" / name
    if not (directory / "ready").exists():
        subprocess.run([sys.executable, "-m", "venv", "--clear", directory], check=True)
        subprocess.run([directory / "bin/python", "-m", "pip", "install", "--quiet", *requirements], check=True)
        (directory / "ready").touch()
    return directory / "bin/python"


def get_peer_environment():
    """Return `os.environ` without the variables that restrict OpenBLAS to older kernels, which would slow the peers."""
    return {k: v for k, v in os.environ.items() if k not in ("OPENBLAS_CORETYPE", "OPENBLAS_L2_SIZE")}


def read_resident_bytes(field_name):
    status = dict(row.split(":", 1) for row in Path("/proc/self/status").read_text().splitlines())
    return int(status[field_name].split()[0]) * 1024


def measure_call(call, max_repeat_seconds=90, budget_seconds=3):
    """Return the first call's time, the best time, the peak memory that a call adds, and its return value.

    The call is repeated up to five times, within `budget_seconds`. A call longer than `max_repeat_seconds` is not
    repeated, so a peer's compilation must take less than that.
    """
    import ctypes

    times, peak, answer = [], 0, None
    while len(times) < 6 and (len(times) < 2 or sum(times[1:]) < budget_seconds) and times[:1] < [max_repeat_seconds]:
        answer = None
        gc.collect()
        ctypes.CDLL(None).malloc_trim(0)  # otherwise reuse of freed memory hides the peak
        Path("/proc/self/clear_refs").write_text("5")  # resets the peak
        before, start = read_resident_bytes("VmRSS"), time.perf_counter()
        answer = call()
        times.append(time.perf_counter() - start)
        peak = read_resident_bytes("VmHWM") - before
    return {"first": times[0], "best": min(times), "peak": max(peak, 0), "answer": answer}


if __name__ == "__main__":
    import importlib

    exchange_file = Path(sys.argv[1])
    module, function, args = pickle.loads(exchange_file.read_bytes())
    peer = getattr(importlib.import_module(f"benchmarks.peers.{module}"), function)
    exchange_file.write_bytes(pickle.dumps(measure_call(lambda: peer(*args))))
