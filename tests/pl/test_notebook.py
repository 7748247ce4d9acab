import subprocess
import sys

import pytest

NOTEBOOK = """
import anndata as ad, numpy as np, cytostate as cs
from IPython.core.interactiveshell import InteractiveShell
from matplotlib.figure import Figure

shell, shown = InteractiveShell.instance(), []
shell.enable_gui = lambda gui: None
shell.run_line_magic("matplotlib", "inline")
shell.run_cell("import matplotlib.pyplot as plt; plt.close(plt.figure())")
shell.display_formatter.active_types = ["text/html", "image/png"]
shell.display_formatter.formatters["image/png"].for_type(Figure, shown.append)
shell.user_ns.update(cs=cs, data=ad.AnnData(np.eye(2), obsm={"X_umap": np.eye(2)}))
plot = "cs.pl.embedding(data, ['0', '1']{})".format
for cell in (plot(""), plot("") + ";", plot(", show=True"), "figure = " + plot(", show=True"), "figure"):
    shell.run_cell(cell, store_history=True).raise_error()
    assert len(shown) == 1, (cell, shown)
    shown.clear()
"""


def test_plot_in_notebook_is_displayed_once(tmp_path, monkeypatch):
    pytest.importorskip("matplotlib_inline")
    monkeypatch.setenv("IPYTHONDIR", str(tmp_path))
    subprocess.run([sys.executable, "-c", NOTEBOOK], check=True)
