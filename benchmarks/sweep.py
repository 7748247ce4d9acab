"""Every function on each form and size of input: ``python -m benchmarks.sweep [pattern ...]``."""

import argparse
import fnmatch
import math
import os
import sys
import tempfile
import warnings
from functools import partial
from itertools import groupby
from pathlib import Path

import anndata as ad
import mudata
from scipy import sparse

import cytostate as cs
from cytostate._errors import InputError

from .harness import get_peer_environment, measure_call
from .workflows import STEPS, measure_saved_size, run_prerequisites

SMALL, MEDIUM, LARGE = 3000, 100_000, 1_000_000
MAX_SCALING_FACTOR = 12
NOISE_MB = 10  # smaller allocations may reuse memory that is already resident
SCRATCH = tempfile.TemporaryDirectory()  # removed at exit
HEADER = """\
| call | 3,000 cells: sparse, dense, MuData, backed (ms) | 100,000 cells: the same (ms) | 1M cells (ms) | growth \
| added memory at 100,000 and 1M (MB) |
|---|---|---|---|---|---|
"""


def convert_input(data, form):
    """Return the input as sparse, dense, MuData or backed, and the `mod` argument that its calls need."""
    if form == "MuData":
        with warnings.catch_warnings(action="ignore"):
            return mudata.MuData({"target": data, "other": data[::2, :5].copy()}), {"mod": "target"}
    if form == "backed":
        path = Path(tempfile.mkdtemp(dir=SCRATCH.name), "data.h5ad")
        data.write_h5ad(path)
        return ad.read_h5ad(path, backed="r"), {}
    if form == "sparse":
        data.X = sparse.csr_matrix(data.X)
    elif form == "dense" and sparse.issparse(data.X):
        data.X = data.X.toarray()
    return data, {}


def run_step(name, data, mod):
    answer = STEPS[name].run(data, **mod)
    return measure_saved_size(answer) if name.startswith("pl.") else answer


def measure_all(names, source, n_cells, form):
    (data, mod), completed, results = convert_input(source(n_cells), form), set(), {}
    for name in names:
        run_prerequisites(name, data, completed, **mod)
        # The small inputs come first, so only they compile.
        try:
            result = measure_call(partial(run_step, name, data, mod), 60 if n_cells == SMALL else 1.5, 0.3)
        except InputError as error:  # such as too few cells for a decay length
            print(f"{name} rejects this input: {error}", file=sys.stderr)
            result = {"best": math.nan, "peak": math.nan}
        results[name] = result["best"] * 1000, result["peak"] / 1e6
        completed.add(name)
        print(f"{name}, {n_cells:,}, {form}: {results[name][0]:.3g} ms", file=sys.stderr, flush=True)
    return results


def measure_rows(names, source):
    small, medium = (
        {form: measure_all(names, source, n_cells, form) for form in ("sparse", "dense", "MuData", "backed")}
        for n_cells in (SMALL, MEDIUM)
    )
    default_form = "sparse" if sparse.issparse(source(SMALL).X) else "dense"
    large = measure_all(names, source, LARGE, default_form)
    for name in names:
        (before, memory_before), (after, memory) = medium[default_form][name], large[name]
        cells = [
            f"`{name}`",
            *(
                ", ".join(format_milliseconds(results[name][0]) for results in size.values())
                for size in (small, medium)
            ),
            format_milliseconds(after),
            highlight_if(f"{after / before:.1f}", after > MAX_SCALING_FACTOR * before),
            highlight_if(
                f"{memory_before:,.0f}, {memory:,.0f}", memory > MAX_SCALING_FACTOR * max(memory_before, NOISE_MB)
            ),
        ]
        yield name, "| " + " | ".join(cells) + " |\n"


def format_milliseconds(milliseconds):
    return f"{milliseconds:.0f}" if milliseconds >= 10 else f"{milliseconds:.1f}"


def highlight_if(text, missed):
    return f"**{text}**" if missed else text


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("patterns", nargs="*", default=["*"], help="calls to time, such as 'pl.*'")
    options = parser.parse_args()
    cs.settings.progress = False
    names = [name for name in STEPS if any(fnmatch.fnmatch(name, p) for p in options.patterns)]
    names.sort(key=lambda name: STEPS[name].source.__name__)
    print(HEADER, end="")
    for source, source_names in groupby(names, lambda name: STEPS[name].source):
        measured = dict(measure_rows(list(source_names), source))
        print(*measured.values(), sep="", end="", flush=True)


if __name__ == "__main__":
    if get_peer_environment() != dict(os.environ):
        os.execve(sys.executable, sys.orig_argv, get_peer_environment())
    main()
