"""Time public calls beside their peers: ``python -m benchmarks [pattern ...]``. Linux only."""

import argparse
import fnmatch
import importlib
import pkgutil
import subprocess
import sys

from . import cases
from .harness import ROOT, IsolatedPeer, case, get_peer_environment, measure_call

HEADER = """\
| case | input | time (s) | peer | peer (s) | speedup | added memory, ours / peer (MB) | quality, ours / peer |
|---|---|---|---|---|---|---|---|"""


def measure_case(name):
    benchmark = case.cases[name]()
    ours, peer = measure_call(benchmark.ours), benchmark.peer
    peer = peer.measure_in_subprocess() if isinstance(peer, IsolatedPeer) else measure_call(peer)
    quality = ""
    if benchmark.quality:
        scores = benchmark.quality(ours["answer"]), (benchmark.peer_quality or benchmark.quality)(peer["answer"])
        quality = f"{benchmark.metric}: {scores[0]:.4g} / {scores[1]:.4g}"
    times = f"{ours['best']:.3g} | {benchmark.peer_name} | {peer['best']:.3g} | {peer['best'] / ours['best']:,.1f}"
    memory = f"{ours['peak'] / 1e6:,.0f} / {peer['peak'] / 1e6:,.0f}"
    return f"| `{name}` | {benchmark.input} | {times} | {memory} | {quality} |"


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("patterns", nargs="*", default=["*"], help="cases to run, such as 'titan.*'")
    parser.add_argument("--list", action="store_true", help="name the cases and stop")
    parser.add_argument("--one", help=argparse.SUPPRESS)
    options = parser.parse_args()
    for module in pkgutil.iter_modules(cases.__path__):
        if not options.one or options.one.startswith(f"{module.name}."):
            importlib.import_module(f"{cases.__name__}.{module.name}")
    if options.one:
        print(f"\n{measure_case(options.one)}")
        return 0
    names = [name for name in case.cases if any(fnmatch.fnmatch(name, pattern) for pattern in options.patterns)]
    if options.list:
        print(*names, sep="\n")
        return 0
    print(HEADER)
    has_failed = False
    for name in names:
        command = [sys.executable, "-m", "benchmarks", "--one", name]
        process = subprocess.run(command, env=get_peer_environment(), cwd=ROOT, stdout=subprocess.PIPE, text=True)
        has_failed |= process.returncode != 0
        print(f"{name} failed" if process.returncode else process.stdout.splitlines()[-1], flush=True)
    return int(has_failed)


if __name__ == "__main__":
    sys.exit(main())
