"""Seeded random sequences of notebook operations, checked against an independent model of the expected state."""

import warnings

import anndata as ad
import numpy as np
import pandas as pd
import pytest

import cytostate as cs
from helpers import round_trip

KEY = "fit"


class Notebook:
    """An AnnData, and the expected state in tables indexed by `.obs["cell"]`, which survives changes of names."""

    def __init__(self, seed, directory):
        self.rng, self.directory = np.random.default_rng(seed), directory
        self.data = ad.AnnData(self.rng.poisson(3, (120, 30)).astype(np.float32))
        self.data.obs["cell"], self.data.obs["pool"] = np.arange(120), "all"
        self.user_columns = []  # must stay in .obs under some name
        self.edited = {}  # the columns in `user_columns` that still have the name that cytostate gave them
        self.fit_numbers = pd.Series(0, index=range(120))
        self.has_user_layer = False
        self.refit()

    def get_column(self, name):
        return self.data.obs[name].astype(str).set_axis(self.data.obs["cell"])

    def list_result_columns(self):
        return [name for name in self.data.obs if name.startswith(KEY) and "backup" not in name and "_id" not in name]

    def fit_part(self, part):
        loadings = pd.DataFrame(self.rng.random((30, 3)), part.var_names, ["a", "b", "c"])
        cs.tl.from_loadings(part, loadings, key_added=KEY)
        self.fit_numbers[part.obs["cell"].to_numpy()] = self.fit_numbers.max() + 1

    def is_one_fit(self):
        return self.fit_numbers[self.data.obs["cell"]].nunique() == 1

    def call_if_valid(self, function, *arguments):
        """Call a tool that reads the fit: it must raise if the result is stale or dropped, and succeed otherwise."""
        if self.is_one_fit() and "names" in self.data.uns.get(KEY, {}):
            function(self.data, KEY, *arguments)
            return True
        with pytest.raises((ValueError, KeyError), match=r"stale|concat"):
            function(self.data, KEY, *arguments)
        return False

    def refit(self):
        self.fit_part(self.data)
        self.edited.clear()
        assert self.list_result_columns() == [f"{KEY}_error"]

    def assign_labels(self):
        if self.call_if_valid(cs.tl.assign):
            self.edited.pop(KEY, None)
            assert self.data.obs[KEY].astype(str).equals(cs.get.weights(self.data, KEY).idxmax(axis=1).astype(str))

    def copy_weights(self):
        if self.call_if_valid(cs.tl.to_obs):
            self.edited = {name: column for name, column in self.edited.items() if name in (KEY, f"{KEY}_error")}

    def rename_components(self):
        names = [f"name{number}" for number in self.rng.choice(10**6, 3, replace=False)]
        if not self.edited:  # renaming also relabels an edited column, which the model does not track
            self.call_if_valid(cs.tl.rename, names)

    def edit_column(self):
        if names := [name for name in self.list_result_columns() if name not in self.edited]:
            name = names[self.rng.integers(len(names))]
            column = self.data.obs[name].copy()
            if name == KEY:
                column = column.cat.add_categories(label := f"manual{self.rng.integers(10**6)}")
            is_selected = self.data.obs["cell"].to_numpy() % 3 == 0
            self.data.obs[name] = column.mask(is_selected, label if name == KEY else column + 1)
            self.edited[name] = self.get_column(name)
            self.user_columns.append(self.edited[name])

    def add_user_fields(self):
        name = f"user_{len(self.user_columns)}"
        self.data.obs[name], self.data.layers[KEY] = self.rng.random(self.data.n_obs), self.data.X.copy()
        self.user_columns.append(self.get_column(name))
        self.has_user_layer = True

    def subset_cells(self):
        self.data = self.data[self.rng.permutation(self.data.n_obs)[: max(40, self.data.n_obs - 15)]].copy()

    def concatenate_parts(self, refit_part=False):
        parts = [self.data[:20].copy(), self.data[20:].copy()]
        if refit_part:
            # An inner join would drop the columns that only one part has.
            self.refit()
            parts = [self.data[:20].copy(), self.data[20:].copy()]
            self.fit_part(parts[1])
            for part in parts:
                cs.tl.assign(part, KEY)
        join, uns_merge = self.rng.choice(["inner", "outer"]), [None, "same", "first"][self.rng.integers(3)]
        self.data = ad.concat(parts, join=join, uns_merge=uns_merge, merge="same", index_unique="-")

    def concatenate_fits(self):
        self.concatenate_parts(refit_part=True)

    def save_and_read(self):
        self.data = round_trip(self.data, self.directory)

    def check_invariants(self):
        columns = [self.get_column(name) for name in self.data.obs]
        for expected in self.user_columns:
            assert any(column.equals(expected[column.index]) for column in columns)
        n_edits = sum(column.name.startswith(KEY) for column in self.user_columns)
        assert len(self.data.obs.filter(like="backup").columns) == n_edits - len(self.edited)
        assert (KEY in self.data.layers) == self.has_user_layer
        self.call_if_valid(cs.get.weights)
        if KEY in self.data.obs and KEY not in self.edited and not self.is_one_fit():
            with pytest.raises(ValueError, match="stale"):
                cs.get.by_sample(self.data, f"obs:{KEY}", "pool")


OPERATIONS = [
    Notebook.refit,
    Notebook.assign_labels,
    Notebook.assign_labels,
    Notebook.copy_weights,
    Notebook.rename_components,
    Notebook.edit_column,
    Notebook.edit_column,
    Notebook.add_user_fields,
    Notebook.subset_cells,
    Notebook.concatenate_parts,
    Notebook.concatenate_fits,
    Notebook.save_and_read,
]


@pytest.mark.parametrize("seed", range(8))
def test_random_operations_keep_user_fields_and_read_no_stale_result(seed, tmp_path):
    notebook = Notebook(seed, tmp_path)
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", ".* was edited after cytostate wrote it")
        for index in notebook.rng.integers(len(OPERATIONS), size=30):
            OPERATIONS[index](notebook)
            notebook.check_invariants()
