"""Time and peak memory on files of 100,000 and a million cells: ``python -m benchmarks.scale DIRECTORY [call ...]``.

The files (9 GB) are written into DIRECTORY once. Each call runs in its own process, after a small one has compiled it.
"""

import argparse
import json
import subprocess
import sys
import time
from pathlib import Path

import anndata as ad
import dask
import h5py
import numpy as np
import pandas as pd

import cytostate as cs

from .harness import get_peer_environment, read_resident_bytes

SIZES = (100_000, 1_000_000)
POOL = 20_000  # simulated cells, of which a file holds copies with fresh noise


def write_files(directory):
    pool = None
    for n_cells in (POOL, *SIZES):
        if (directory / f"tissue_{n_cells}.h5ad").exists():
            continue
        pool = pool or cs.datasets.cohorts([POOL // 5] * 5, n_genes=20_000, n_shared=5, depth=1150, rng=7)
        rng, path = np.random.default_rng(n_cells), directory / f"cells_{n_cells}.h5ad"
        obs = pd.concat([pool.obs] * (n_cells // POOL), ignore_index=True).rename(index=str)
        ad.AnnData(obs=obs, var=pool.var).write_h5ad(path)
        with h5py.File(path, "a") as file:
            for copy in range(n_cells // POOL):
                counts = pool.X.copy()
                counts.data += rng.random(counts.nnz, dtype=np.float32) < 0.1
                if copy == 0:
                    ad.io.write_elem(file, "X", counts, dataset_kwargs={"chunks": (2**18,)})
                else:
                    ad.io.sparse_dataset(file["X"]).append(counts)
        tissue = cs.datasets.tissue(n_cells, rng=7)
        tissue.write_h5ad(directory / f"raw_tissue_{n_cells}.h5ad")
        cs.pp.normalize_markers(tissue)
        tissue.X = tissue.layers.pop("markers_normalized")
        tissue.uns = {}
        tissue.write_h5ad(directory / f"tissue_{n_cells}.h5ad")
        print(f"{n_cells:,} cells, {pool.X.nnz / POOL:,.0f} non-zeros a cell", flush=True)


def stream_clr(data, n_jobs):
    """Stream the CLR layer through a Dask array, since it would not fit in memory."""
    lazy = ad.AnnData(ad.experimental.read_elem_lazy(data.file["X"]), obs=data.obs, var=data.var)
    cs.pp.clr(lazy, n_jobs=n_jobs)
    dask.compute(*(block.sum() for block in lazy.layers["clr"].to_delayed().ravel()))


def score_signatures(data, n_jobs):
    cs.tl.overall_expression(data, {f"s{i}": list(data.var_names[i::400]) for i in range(50)}, n_jobs=n_jobs)


MODEL = {}
CALLS = {
    "pp.clr": ("cells", stream_clr),
    "pp.pseudobulk": ("cells", lambda data, n_jobs: cs.pp.pseudobulk(data, "sample", n_jobs=n_jobs)),
    "tl.titan": ("cells", lambda data, n_jobs: cs.tl.titan(data, 20, n_jobs=n_jobs)),
    "tl.gmdf": ("cells", lambda data, n_jobs: cs.tl.gmdf(data, "cohort", n_jobs=n_jobs)),
    "tl.aanet": ("cells", lambda data, n_jobs: cs.tl.aanet(data, 5, n_jobs=n_jobs)),
    "tl.project": ("cells", lambda data, n_jobs: cs.tl.project(data, MODEL["titan"], "titan", n_jobs=n_jobs)),
    "tl.overall_expression": ("cells", score_signatures),
    "pp.normalize_markers": ("raw_tissue", lambda data, n_jobs: cs.pp.normalize_markers(data, n_jobs=n_jobs)),
    "tl.mpi": ("tissue", lambda data, n_jobs: cs.tl.mpi(data, n_jobs=n_jobs)),
    "tl.ccd_cmd": ("tissue", lambda data, n_jobs: cs.tl.ccd_cmd(data, n_jobs=n_jobs)),
}


def measure_in_process(directory, name, n_cells, n_jobs, backed):
    cs.settings.progress = False
    kind, call = CALLS[name]
    if name == "tl.project":
        MODEL["titan"] = cs.tl.titan(ad.read_h5ad(directory / f"cells_{POOL}.h5ad"), 20, copy=True)[:1].copy()
    call(ad.read_h5ad(directory / f"{kind}_{POOL}.h5ad", backed="r"), n_jobs)
    data = ad.read_h5ad(directory / f"{kind}_{n_cells}.h5ad", backed="r" if backed else None)
    start = time.perf_counter()
    call(data, n_jobs)
    return time.perf_counter() - start, read_resident_bytes("VmHWM") / 1e9  # getrusage would count the parent too


def measure_in_subprocess(directory, name, n_cells, n_jobs=None, backed=True):
    command = [
        sys.executable,
        "-m",
        "benchmarks.scale",
        directory,
        "--one",
        json.dumps([name, n_cells, n_jobs, backed]),
    ]
    return json.loads(subprocess.run(command, check=True, stdout=subprocess.PIPE, env=get_peer_environment()).stdout)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("directory", type=Path)
    parser.add_argument("calls", nargs="*", default=list(CALLS))
    parser.add_argument("--one", type=json.loads, help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.one:
        print(json.dumps(measure_in_process(options.directory, *options.one)))
        return
    options.directory.mkdir(parents=True, exist_ok=True)
    write_files(options.directory)
    print("| call | 100,000 (s) | 1M (s) | growth | peak, 100,000 (GB) | peak, 1M (GB) | 2 threads against 1 |")
    print("|---|---|---|---|---|---|---|")
    for name in filter(CALLS.__contains__, options.calls):
        (small, small_peak), (large, peak) = (
            measure_in_subprocess(options.directory, name, n_cells) for n_cells in SIZES
        )
        speedup = ""
        if name in ("tl.titan", "tl.gmdf"):
            one, two = (measure_in_subprocess(options.directory, name, SIZES[0], n, backed=False)[0] for n in (1, 2))
            one_backed = measure_in_subprocess(options.directory, name, SIZES[0], 1)[0]
            speedup = f"{one / two:.2f} in memory, {one_backed / small:.2f} backed"
        cells = [
            f"`{name}`",
            f"{small:.3g}",
            f"{large:.3g}",
            f"{large / small:.1f}",
            f"{small_peak:.1f}",
            f"{peak:.1f}",
            speedup,
        ]
        print("| " + " | ".join(cells) + " |", flush=True)


if __name__ == "__main__":
    main()
