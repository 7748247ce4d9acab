"""Scaling with the number of threads: ``python -m benchmarks.threads [--threads 1 4 16] [call ...]``."""

import argparse
import time
from functools import cache

import anndata as ad

import cytostate as cs

POOL_SIZE = 20_000  # simulated cells, which larger inputs repeat


@cache
def simulate_cells(n_cells):
    if n_cells == POOL_SIZE:
        return cs.datasets.cohorts([POOL_SIZE // 5] * 5, n_genes=20_000, n_shared=5, depth=1150, rng=7)
    pool = simulate_cells(POOL_SIZE)
    return ad.concat([pool] * (n_cells // POOL_SIZE), index_unique="-")


def simulate_tumours(n_cells):
    return cs.datasets.tumours(20, n_cells // 20, n_genes=5000, rng=7)


def simulate_normalized_tissue(n_cells):
    return cs.pp.normalize_markers(cs.datasets.tissue(n_cells, rng=7), copy=True)


# Name: input, number of cells, function and positional arguments.
CALLS = {
    "titan": (simulate_cells, 1_000_000, cs.tl.titan, [20]),
    "gmdf": (simulate_cells, 1_000_000, cs.tl.gmdf, ["cohort"]),
    "aanet": (simulate_cells, 200_000, cs.tl.aanet, [5]),
    "titan_automatic": (simulate_cells, POOL_SIZE, cs.tl.titan, []),
    "meta_programs": (simulate_tumours, 40_000, cs.tl.meta_programs, ["tumour"]),
    "ccd_cmd": (simulate_normalized_tissue, 500_000, cs.tl.ccd_cmd, []),
}


def measure_call(function, data, arguments, n_jobs):
    """Return the wall time, and the calling thread's fraction of the CPU time."""
    clocks = time.perf_counter, time.thread_time, time.process_time
    starts = [clock() for clock in clocks]
    function(data, *arguments, n_jobs=n_jobs)
    wall, caller, total = (clock() - start for clock, start in zip(clocks, starts, strict=True))
    return wall, caller / total


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("calls", nargs="*", default=list(CALLS))
    parser.add_argument("--threads", type=int, nargs="+", default=[1, 4, 16])
    options = parser.parse_args()
    cs.settings.progress = False
    print(f"| call | cells | seconds with {options.threads} threads | speedup | CPU time in the calling thread |")
    print("|---|---|---|---|---|")
    for name in options.calls:
        simulate, n_cells, function, arguments = CALLS[name]
        function(simulate(POOL_SIZE)[::4].copy(), *arguments)  # compiles the kernels
        data = simulate(n_cells)
        times, fractions = zip(*(measure_call(function, data, arguments, n) for n in options.threads), strict=True)
        seconds = " / ".join(f"{value:.3g}" for value in times)
        print(f"| {name} | {n_cells:,} | {seconds} | {times[0] / times[-1]:.1f} | {fractions[-1]:.0%} |", flush=True)


if __name__ == "__main__":
    main()
