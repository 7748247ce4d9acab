"""Conventions for the signature and the docstring of every public function."""

import inspect
import re
import subprocess
import sys

import pytest

import cytostate as cs

MODULES = ["pp", "tl", "pl", "get", "io", "datasets"]
FUNCTIONS = {
    f"{module}.{name}": member
    for module in MODULES
    for name in getattr(cs, module).__all__
    if inspect.isfunction(member := getattr(getattr(cs, module), name))
}
every_function = pytest.mark.parametrize("function", FUNCTIONS.values(), ids=FUNCTIONS)


def get_docstring_section(function, title):
    match = re.search(rf"^{title}\n-+\n(.+?)(?=^\w+( \w+)?\n-+\n|\Z)", inspect.getdoc(function), re.M | re.S)
    return match[1] if match else ""


@every_function
def test_function_has_max_three_positional_parameters(function):
    arguments = inspect.signature(function).parameters.values()
    assert len([a for a in arguments if a.kind not in (a.KEYWORD_ONLY, a.VAR_KEYWORD)]) <= 3


@every_function
def test_docstring_lists_every_parameter(function):
    entries = re.findall(r"^(\S.*)\n +\S", get_docstring_section(function, "Parameters"), re.M)
    assert {name.strip("* ") for entry in entries for name in entry.split(",")} == set(
        inspect.signature(function).parameters
    )


@every_function
def test_docstring_has_returns_section(function):
    assert get_docstring_section(function, "Returns").strip()


def test_import_defers_slow_libraries():
    code = """
import sys, cytostate as cs
for module in (cs.pp, cs.tl, cs.get, cs.io, cs.datasets):
    [getattr(module, name) for name in module.__all__]
print(*{"torch", "scanpy", "matplotlib", "mudata"} & set(sys.modules))
"""
    assert not subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True).stdout.split()
