"""Result tables of ccD-CMD: coherence per group and per spatial window."""

from dataclasses import dataclass

import numpy as np
import pandas as pd

from cytostate._data.container import Container, Groups
from cytostate._domain.coordinates import read_coordinates
from cytostate._errors import InputError
from cytostate._messages import format_items, logger, warn_user
from cytostate._methods.cell_cycle.analysis import INTERVAL_COLUMNS, CycleResult
from cytostate._methods.cell_cycle.coherence import measure_coherence
from cytostate._numerics.blocks import Array
from cytostate._validation import check_positive

_CLASSES = ("coherent", "skewed", "non-canonical", "unclassified", "no variation", "too few cells")
_MIN_ORIENTATION = 0.1


@dataclass(frozen=True)
class CoherenceClassifier:
    """Thresholds that map CFD and IOV to a coherence class."""

    min_cells: int
    cfd_threshold: float
    iov_threshold: float
    form: str

    def __post_init__(self) -> None:
        check_positive("cfd_threshold", self.cfd_threshold)
        check_positive("iov_threshold", self.iov_threshold)

    def classify_groups(self, n_cells: Array, cfd: Array, iov: Array) -> dict[str, Array]:
        """Return the columns `cfd`, `iov` and `coherence`; the measures are NaN below `min_cells`."""
        has_too_few = n_cells < self.min_cells
        codes = np.where(iov > self.iov_threshold, 1, np.where(cfd > self.cfd_threshold, 2, 0))
        codes = np.select([has_too_few, np.isnan(cfd)], [5, 4], codes if self.form == "absolute" else 3)
        labels = pd.Categorical.from_codes(codes, _CLASSES).remove_unused_categories()
        return {
            "cfd": np.where(has_too_few, np.nan, cfd),
            "iov": np.where(has_too_few, np.nan, iov),
            "coherence": labels,
        }


def build_coherence_table(cycle: CycleResult, groups: Groups, classifier: CoherenceClassifier) -> pd.DataFrame:
    """Return the table `.uns[key]["coherence"]`, with one row per group."""
    measures = dict(cycle.measures)
    table = pd.DataFrame(
        {"n_cells": cycle.n_cells, "n_left_out": groups.sizes - cycle.n_cells}
        | classifier.classify_groups(cycle.n_cells, measures.pop("cfd"), measures.pop("iov"))
        | measures
    )
    table.loc[table["cfd"].isna(), table.columns.intersection(["relative_cfd", *INTERVAL_COLUMNS])] = np.nan
    table["oriented"] = table["orientation"] > _MIN_ORIENTATION
    has_cycle = (table["time_variance_explained"] > 0.5) & (table["time_eigenvalue_ratio"] < 0.5)
    table["folded"] = has_cycle & (table["variance_explained"] < table["time_variance_explained"] / 2)
    labels = pd.DataFrame({"group": groups.labels})
    for name in groups.table.columns.difference(table.columns, sort=False):
        labels[name.replace("/", "_")] = groups.table[name]
    return labels.join(table)


def report_diagnostics(cycle: CycleResult, table: pd.DataFrame, min_cells: int) -> None:
    """Raise `InputError` if no cell was embedded, and report folded or unoriented groups."""
    if np.isnan(cycle.time).all():
        if (n_cells := table["n_cells"].max()) < min_cells:
            raise InputError(
                f"Too few cells: the largest group has {n_cells:,} with finite, non-constant markers, and "
                f"min_cells is {min_cells}. Pool groups, or lower min_cells."
            )
        raise InputError("The cells' markers vary in fewer than two directions, so they form no ring. Add markers.")
    if len(folded := table["group"][table["folded"]]):
        warn_user(
            f"The published distance folds the cycle of {format_items(folded)}: opposite phases coincide, "
            "so IOV can miss a skew. Time is not affected. Pass form='signed' for a ring that is not folded."
        )
    if len(unoriented := table["group"][table["orientation"].notna() & ~table["oriented"]]):
        logger.info(
            "Time is unoriented in %s. Pass the peak phases of more markers with peaks=.", format_items(unoriented)
        )


@dataclass(frozen=True)
class SpatialWindows:
    """Square grid over each sample."""

    cells: pd.DataFrame  # sample code and window centre of each selected cell
    samples: list[str]

    @classmethod
    def from_coordinates(
        cls, container: Container, selected: Array, size: float, sample_key: str | None, spatial_key: str
    ) -> "SpatialWindows":
        """Assign the selected cells to squares of side `size`, aligned to the origin of the coordinates."""
        size = check_positive("window_size", size)
        tissue = read_coordinates(container, selected, sample_key, spatial_key)
        x, y = ((np.floor(tissue.points / size) + 0.5) * size).T
        return cls(pd.DataFrame({"sample": tissue.samples.codes, "x": x, "y": y}), tissue.samples.labels)

    def measure_windows(
        self, cycle: CycleResult, groups: Groups, classifier: CoherenceClassifier
    ) -> tuple[pd.DataFrame, Array, Array]:
        """Return a table with one row per group and window, and the CFD and IOV of each cell's window."""
        is_embedded = ~np.isnan(cycle.distances)
        windows = self.cells.assign(group=groups.codes)[is_embedded].groupby(["group", "sample", "x", "y"])
        table, codes = windows.size().rename("n_cells").reset_index(), windows.ngroup().to_numpy()
        cfd, iov = measure_coherence(cycle.angles[is_embedded], cycle.distances[is_embedded], codes, len(table))
        table = table.assign(
            group=np.array(groups.labels, dtype=object)[table["group"]],
            sample=np.array(self.samples, dtype=object)[table["sample"]],
            **classifier.classify_groups(table["n_cells"].to_numpy(), cfd, iov),
        )
        per_cell = np.full((2, len(is_embedded)), np.nan)
        per_cell[:, is_embedded] = table[["cfd", "iov"]].to_numpy()[codes].T
        return table, per_cell[0], per_cell[1]
