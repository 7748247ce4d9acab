"""Print pip constraints that pin each runtime requirement in pyproject.toml to its lower bound."""

import re
import sys
import tomllib
from pathlib import Path

project = tomllib.loads((Path(__file__).parent.parent / "pyproject.toml").read_text(encoding="utf-8"))["project"]
extras = project["optional-dependencies"]
for requirement in [*project["dependencies"], *extras["spatial"], *extras["dask"]]:
    if ";" in requirement:  # an exclusion for a newer Python
        continue
    match = re.fullmatch(r"([\w.-]+)(?:\[.*\])?>=([\d.]+)(?:,.*)?", requirement)
    if match is None:
        sys.exit(f"{requirement!r} has no lower bound. Write it as 'name>=version'.")
    sys.stdout.write(f"{match[1]}=={match[2]}\n")
