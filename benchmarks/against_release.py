"""CPU time on one thread against another checkout: ``python -m benchmarks.against_release CHECKOUT [call ...]``.

The inputs are made once, with this checkout. Each checkout then times the calls in a process of its own. A topic model
is scored by the perplexity of 5,000 further cells.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import time
import warnings
from pathlib import Path

import anndata as ad
import numpy as np

import cytostate as cs

from .harness import ROOT, get_reference_path
from .resampling import resample_cells

N_HELD_OUT = 5000
N_WARM_UP = 2500


def fit_automatic_topics(data):
    cs.tl.titan(data, n_jobs=1)


def fit_twenty_topics(data):
    cs.tl.titan(data, 20, n_jobs=1)


def assess_stability(data):
    cs.tl.stability(data, "titan", n_jobs=1)


def project_cells(data):
    cs.tl.project(data, data, "titan", key_added="projected", n_jobs=1)


# Name: input, its number of observations, the untimed call that must come first, and the timed call.
CALLS = {
    "titan_automatic": ("cohorts", 20_000, None, fit_automatic_topics),
    "titan_automatic_blood": ("blood", 20_000, None, fit_automatic_topics),
    "titan": ("blood", 200_000, None, fit_twenty_topics),
    "project": ("blood", 200_000, fit_twenty_topics, project_cells),
    "stability_small": ("blood", 10_000, fit_twenty_topics, assess_stability),
    "stability": ("blood", 100_000, fit_twenty_topics, assess_stability),
    "meta_programs": ("tumours", 10_000, None, lambda data: cs.tl.meta_programs(data, "tumour", n_jobs=1)),
    "xdec_automatic": ("bulk", 1000, None, lambda data: cs.tl.xdec(data, n_jobs=1)),
    "magic": ("panel", 100_000, None, lambda data: cs.pp.magic(data, n_jobs=1)),
}
SIMULATORS = {
    "cohorts": lambda count: cs.datasets.cohorts([count // 5] * 5, n_genes=20_000, n_shared=5, depth=1150, rng=7),
    "blood": lambda count: resample_cells(
        ad.read_h5ad(get_reference_path("data/pbmc3k.h5ad")), count, np.random.default_rng(7)
    ),
    "tumours": lambda count: cs.datasets.tumours(10, count // 10, n_genes=5000, rng=7),
    "bulk": lambda count: cs.datasets.bulk_mixtures(n_samples=count, n_types=6, n_genes=10_000, rng=7)[0],
    # Few enough genes for magic's dense output.
    "panel": lambda count: cs.datasets.cohorts([count // 5] * 5, n_genes=3000, n_shared=5, depth=1150, rng=7),
}


def write_inputs(directory, names):
    """Write each input in random order, with enough observations for its largest call and the held-out cells."""
    for source in {CALLS[name][0] for name in names}:
        count = max(CALLS[name][1] for name in names if CALLS[name][0] == source)
        data = SIMULATORS[source](count + N_HELD_OUT * (source in ("cohorts", "blood")))
        data[np.random.default_rng(0).permutation(data.n_obs)].write_h5ad(directory / f"{source}.h5ad")


def time_call(directory, name):
    """Return the CPU seconds of a call and, for a topic model, its number of topics and held-out perplexity."""
    source, count, prepare, function = CALLS[name]
    pool = ad.read_h5ad(directory / f"{source}.h5ad")
    for size in (min(N_WARM_UP, count // 2), count):  # the first size compiles the kernels
        data = pool[:size].copy()
        if prepare:
            prepare(data)
        start = time.process_time()
        function(data)
        seconds = time.process_time() - start
    if not name.startswith("titan"):
        return seconds, ""
    perplexities = cs.tl.project(pool[-N_HELD_OUT:], data, "titan", copy=True).obs["titan_error"]
    return seconds, f"{np.exp(np.log(perplexities).mean()):.1f} ({len(data.uns['titan']['names'])})"


def time_checkout(checkout, directory, name):
    command = [sys.executable, "-m", "benchmarks.against_release", checkout, name, "--inputs", directory]
    environment = os.environ | {"PYTHONPATH": str(checkout / "src")}
    return json.loads(subprocess.check_output(command, env=environment, cwd=ROOT))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("checkout", type=Path)
    parser.add_argument("calls", nargs="*", default=list(CALLS))
    parser.add_argument("--inputs", type=Path, help=argparse.SUPPRESS)  # set in the child processes
    options = parser.parse_args()
    checkout = options.checkout.resolve()
    if not (checkout / "src" / "cytostate").is_dir():
        parser.error(f"{checkout} has no src/cytostate.")
    cs.settings.progress = False
    warnings.simplefilter("ignore")
    if options.inputs:
        assert Path(cs.__file__).is_relative_to(checkout), f"cytostate was imported from {cs.__file__}"
        print(json.dumps(time_call(options.inputs, *options.calls)))
        return
    print("| call | observations | CPU seconds, other / this checkout | speedup | perplexity (topics), other / this |")
    print("|---|---|---|---|---|")
    with tempfile.TemporaryDirectory() as directory:
        write_inputs(Path(directory), options.calls)
        for name in options.calls:
            (before, score_before), (after, score) = (time_checkout(p, directory, name) for p in (checkout, ROOT))
            cells = [name, f"{CALLS[name][1]:,}", f"{before:.3g} / {after:.3g}", f"{before / after:.1f}"]
            print("| " + " | ".join([*cells, score and f"{score_before} / {score}"]) + " |", flush=True)


if __name__ == "__main__":
    main()
