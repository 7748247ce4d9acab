import re
import runpy
from pathlib import Path

import cytostate as cs

ROOT = Path(__file__).parents[1]


def test_api_page_lists_every_public_name_once():
    listed = re.findall(r"^   (\w+\.\w+)$", (ROOT / "docs" / "api.md").read_text(encoding="utf-8"), re.MULTILINE)
    modules = [name for name in cs.__all__ if name != "settings"]
    assert sorted(listed) == sorted(f"{module}.{name}" for module in modules for name in getattr(cs, module).__all__)


def test_benchmark_sweep_covers_every_public_function():
    steps = runpy.run_path(str(ROOT / "benchmarks" / "workflows.py"))["STEPS"]
    names = {f"{module}.{name}" for module in ("pp", "tl", "get", "pl") for name in getattr(cs, module).__all__}
    assert names - set(steps) == {"tl.Comparison"}
