"""Fixtures for the tests and for the examples in docstrings."""

import os
import sys
from pathlib import Path

import pytest

os.environ["MPLBACKEND"] = "agg"
os.environ["OMP_NUM_THREADS"] = "1"  # otherwise the BLAS threads of pytest's workers spin on each other's cores

REFERENCE = os.environ.get("CYTOSTATE_REFERENCE_DATA")


def pytest_collection_modifyitems(items):
    for item in items:
        if "reference" in getattr(item, "fixturenames", ()):
            item.add_marker(pytest.mark.reference)


@pytest.fixture(scope="session")
def reference():
    """The directory with data/ and expected/. Tests that request it are marked, and skipped if it is not set."""
    if not REFERENCE:
        pytest.skip("CYTOSTATE_REFERENCE_DATA is not set")
    return Path(REFERENCE)


@pytest.fixture(scope="session", autouse=True)
def _offline_resources(tmp_path_factory):
    """Fill the download cache with small test files, and replace every URL, so that no test can reach the network."""
    from resources import install_test_resources

    with pytest.MonkeyPatch.context() as monkeypatch:
        install_test_resources(tmp_path_factory.mktemp("resources"), monkeypatch)
        yield


@pytest.fixture
def resource_server(tmp_path, monkeypatch):
    """A loopback server of the small test files, with an empty download cache."""
    from resources import serve_resources

    with serve_resources(tmp_path, monkeypatch) as server:
        yield server


@pytest.fixture
def public_resources(reference, monkeypatch):
    """The directory with the published resource files, set as the download cache."""
    from resources import install_public_resources

    install_public_resources(reference / "resources", monkeypatch)
    return reference / "resources"


@pytest.fixture(scope="session")
def _pbmc():
    import cytostate as cs

    return cs.datasets.pbmc()


@pytest.fixture
def pbmc(_pbmc):
    return _pbmc.copy()


@pytest.fixture(autouse=True)
def _close_figures():
    yield
    if pyplot := sys.modules.get("matplotlib.pyplot"):
        pyplot.close("all")
