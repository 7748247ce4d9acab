"""`tl.aanet` on a GPU beside the CPU, on the same machine: ``python -m benchmarks.gpu [device]``."""

import sys
import time

import numpy as np

import cytostate as cs
from cytostate._numerics.matching import match_columns

INPUTS = [(10_000, 4, 4), (1_000_000, 5, 5), (10_000, 4, None)]  # cells, archetypes, and the number asked for


def time_fit(adata, n_archetypes, device):
    """Return the minimum time of three fits, and the affinities."""
    times = []
    for _ in range(3):
        start = time.perf_counter()
        cs.tl.aanet(adata, n_archetypes, use_rep="X", device=device)
        times.append(time.perf_counter() - start)
    return min(times), adata.obsm["X_aanet"]


def main(device="cuda"):
    print("| cells | archetypes | time, CPU / GPU (s) | r with the truth, CPU / GPU | least r between the two |")
    print("|---|---|---|---|---|")
    for n_cells, k, requested in INPUTS:
        adata = cs.datasets.curved_simplex(n_cells, k, n_features=20, radius=2, noise=0.02, rng=51)
        truth = np.asarray(adata.obsm["true_weights"])
        (cpu_time, cpu), (gpu_time, gpu) = time_fit(adata, requested, None), time_fit(adata, requested, device)
        cells = [
            f"{n_cells:,}",
            str(k) if requested else f"chosen: {cpu.shape[1]} / {gpu.shape[1]}",
            f"{cpu_time:.2f} / {gpu_time:.2f}",
            " / ".join(f"{match_columns(truth, affinities)[1].mean():.4f}" for affinities in (cpu, gpu)),
            f"{match_columns(cpu, gpu)[1].min():.4f}",
        ]
        print("| " + " | ".join(cells) + " |", flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
