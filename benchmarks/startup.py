"""What importing and compiling cost in a new process: ``python -m benchmarks.startup``."""

import subprocess
import sys
import tempfile
from pathlib import Path

from .harness import get_peer_environment

METHODS = {
    "tl.aanet": ("d = cs.datasets.tumours()", "cs.tl.aanet(d, 4)"),
    "tl.xdec": ("d, r = cs.datasets.bulk_mixtures()", "cs.tl.xdec(d, reference=r, reference_key='cell_type')"),
    "tl.titan": ("d = cs.datasets.tumours()", "cs.tl.titan(d, 10)"),
    "tl.gmdf": ("d = cs.datasets.cohorts()", "cs.tl.gmdf(d, 'cohort')"),
    "pp.normalize_markers, tl.mpi, tl.ccd_cmd": (
        "d = cs.datasets.tissue()",
        "cs.pp.normalize_markers(d); cs.tl.mpi(d); cs.tl.ccd_cmd(d)",
    ),
}


def time_in_subprocess(setup, statement, **variables):
    code = f"import time; {setup}; start = time.perf_counter(); {statement}; print(time.perf_counter() - start)"
    run = subprocess.run(
        [sys.executable, "-c", code], check=True, capture_output=True, env=get_peer_environment() | variables
    )
    return float(run.stdout)


def main():
    for setup, module in [("pass", "anndata"), ("pass", "scanpy"), ("import anndata", "cytostate")]:
        print(f"import {module}: {min(time_in_subprocess(setup, f'import {module}') for _ in range(3)):.3f} s")
    print("| calls | first process (s) | next process (s) | kernels compiled again |\n|---|---|---|---|")
    for name, (setup, call) in METHODS.items():
        with tempfile.TemporaryDirectory() as cache:
            runs = []
            for _ in range(2):
                time = time_in_subprocess(f"import cytostate as cs; {setup}", call, NUMBA_CACHE_DIR=cache)
                runs.append((time, {(path, path.stat().st_mtime_ns) for path in Path(cache).rglob("*.nbc")}))
        print(f"| `{name}` | {runs[0][0]:.1f} | {runs[1][0]:.1f} | {len(runs[1][1] - runs[0][1])} |", flush=True)


if __name__ == "__main__":
    main()
