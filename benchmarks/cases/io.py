"""The readers against pandas. Each case names the parser that pandas uses."""

import atexit
import shutil
import tempfile
from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.csv
from anndata import AnnData

import cytostate as cs
from benchmarks.harness import Benchmark, case


def make_temporary_path(name):
    directory = tempfile.mkdtemp()
    atexit.register(shutil.rmtree, directory)
    return Path(directory, name)


def write_table(table, name):
    path = make_temporary_path(name)
    options = pyarrow.csv.WriteOptions(quoting_style="none")
    pyarrow.csv.write_csv(pa.Table.from_pandas(table, preserve_index=False), path, options)
    return path


def compute_mean(adata):
    return adata.X.mean(dtype=np.float64)


def make_cells_benchmark(n_cells, engine):
    rng = np.random.default_rng(5)
    markers = [f"CD{j}" for j in range(40)]
    shapes = ["X_centroid", "Y_centroid", "Area", "MajorAxisLength", "Eccentricity", "Solidity"]
    table = pd.DataFrame(rng.lognormal(7, 1, (n_cells, 46)), columns=[*markers, *shapes])
    table.insert(0, "CellID", np.arange(1, n_cells + 1))
    path = write_table(table, "slide.csv")

    def run_peer():
        table = pd.read_csv(path, engine=engine)
        table.index = "slide_" + table["CellID"].astype(str).rename(None)
        obs = table[["CellID", *shapes[2:]]].assign(sample=pd.Categorical.from_codes([0] * len(table), ["slide"]))
        x = np.ascontiguousarray(table[markers].to_numpy(dtype=np.float32))
        return AnnData(x, obs, pd.DataFrame(index=markers), obsm={"spatial": table[shapes[:2]].to_numpy()})

    description = f"{n_cells:,} cells x 40 markers, {path.stat().st_size / 1e6:.0f} MB"
    name = f"pandas read_csv ({engine}) into AnnData"
    return Benchmark("io.read_cells", description, lambda: cs.io.read_cells(path), name, run_peer, "mean", compute_mean)


@case
def cells_large():
    return make_cells_benchmark(500_000, "pyarrow")


@case
def cells_default_parser():
    return make_cells_benchmark(200_000, "c")


def make_expression(n_genes, n_samples):
    values = np.random.default_rng(6).lognormal(3, 2, (n_genes, n_samples)).round(4)
    genes = pd.Index([f"GENE{i}" for i in range(n_genes)], name="gene")
    return pd.DataFrame(values, genes, [f"S{j}" for j in range(n_samples)])


def make_bulk_benchmark(path, description, name, read):
    def run_peer():
        return AnnData(read(path).astype(np.float32).T)

    return Benchmark(
        "io.read_bulk",
        description,
        lambda: cs.io.read_bulk(path),
        f"{name} into AnnData",
        run_peer,
        "mean",
        compute_mean,
    )


def make_bulk_csv_benchmark(n_samples):
    path = write_table(make_expression(20_000, n_samples).reset_index(), "bulk.csv")
    description = f"20,000 genes x {n_samples:,} samples"
    return make_bulk_benchmark(
        path, description, "pandas read_csv (pyarrow)", lambda p: pd.read_csv(p, index_col=0, engine="pyarrow")
    )


@case
def bulk_large():
    return make_bulk_csv_benchmark(1000)


@case
def bulk_spreadsheet():
    make_expression(20_000, 12).to_excel(path := make_temporary_path("bulk.xlsx"))
    name = "pandas read_excel (calamine)"
    return make_bulk_benchmark(
        path, "20,000 genes x 12 samples, xlsx", name, lambda p: pd.read_excel(p, index_col=0, engine="calamine")
    )
