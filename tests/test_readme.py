import re
import runpy
import sys
from functools import partial
from pathlib import Path

import anndata as ad
import pytest
import scanpy as sc

import cytostate as cs

ROOT = Path(__file__).parent.parent
README = (ROOT / "README.md").read_text(encoding="utf-8")


def test_readme_example_runs(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (example,) = re.findall(r"```python\n(.*?)```", README, re.DOTALL)
    exec(example, {})
    assert {"B cell", "Cytotoxic"} <= set(cs.get.weights(ad.read_h5ad("cells.h5ad"), "titan"))
    assert Path("overview.png").exists()


def test_ci_runs_readme_test_command():
    (command,) = re.findall(r"^python3 .*pytest.*$", README, re.MULTILINE)
    assert command in (ROOT / ".ci/run").read_text()


@pytest.mark.parametrize("use_user_file", [False, True])
def test_quickstart_runs_all_six_methods(use_user_file, pbmc, tmp_path, monkeypatch, capsys):
    arguments = ["quickstart.py", "--output", str(tmp_path)]
    if use_user_file:
        ad.AnnData(pbmc.X.log1p(), var=pbmc.var, layers={"counts": pbmc.X}).write_h5ad(tmp_path / "user.h5ad")
        arguments.append(str(tmp_path / "user.h5ad"))
        # UMAP compiles for over a minute, so the first two columns stand in for it.
        monkeypatch.setattr(sc.pp, "neighbors", partial(sc.pp.neighbors, method="gauss", transformer="sklearn"))
        monkeypatch.setattr(sc.tl, "umap", lambda topics: topics.obsm.update(X_umap=topics.X[:, :2]))
    monkeypatch.setattr(sys, "argv", arguments)
    runpy.run_path(str(ROOT / "tutorials/quickstart.py"), run_name="__main__")
    stored = {key for name in ("cells", "bulk", "tissue") for key in ad.read_h5ad(tmp_path / f"{name}.h5ad").uns}
    assert stored >= {"aanet", "xdec", "titan", "gmdf", "mpi", "ccd_cmd"}
    assert capsys.readouterr().out.count("NKG7") >= 2
    assert (tmp_path / "overview.png").exists()
