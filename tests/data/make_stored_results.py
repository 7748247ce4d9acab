"""Write format_<number>.zip: results of all six methods on simulated data, in the current stored format.

An archive represents users' files, so it is never regenerated after a release: a new format gets a new archive.
Run as ``PYTHONPATH=tests python tests/data/make_stored_results.py`` under Python 3.11, anndata 0.12 and pandas 2, whose
files later versions can both read and write.
"""

import shutil
import tempfile
from pathlib import Path

import cytostate as cs
from calls import CALLS, simulate_input

KEYS = ["aanet", "xdec", "titan", "gmdf", "titan_batches", "meta_programs"]


def main():
    cells, tissue = simulate_input("cells").copy(), simulate_input("tissue").copy()
    cs.pp.magic(cells, n_pcs=5, expression=False)
    cs.tl.aanet(cells, 3, model="network", n_pcs=5)
    for name in ("xdec", "titan", "gmdf", "meta_programs"):
        CALLS[name](cells)
    CALLS["titan"](cells, batch_key="group", key_added="titan_batches")
    for name in ("normalize_markers", "mpi", "ccd_cmd"):
        CALLS[name](tissue)
    new = simulate_input("cells", 2)[:20]
    cells.uns["new_cells"] = {
        "counts": new.X.copy(),
        "group": new.obs["group"].to_numpy(dtype=object),
        **{key: cs.tl.project(new, cells, key, copy=True).obsm[f"X_{key}"] for key in KEYS},
    }
    with tempfile.TemporaryDirectory() as directory:
        cells.write_h5ad(Path(directory, "cells.h5ad"))
        tissue.write_h5ad(Path(directory, "tissue.h5ad"))
        shutil.make_archive(str(Path(__file__).with_name(f"format_{cells.uns['titan']['format']}")), "zip", directory)


if __name__ == "__main__":
    main()
