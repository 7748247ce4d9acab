"""Results that hold one value per tissue section or group of cells, as input to sample-level analyses."""

from dataclasses import dataclass

import numpy as np
import pandas as pd

from cytostate._data.container import Container
from cytostate._numerics.blocks import Array
from cytostate._results.store import read_result
from cytostate._validation import as_names

GROUP_METRIC_METHODS = ("ccd_cmd", "spatial_correlation", "score_colocalization")


@dataclass(frozen=True)
class GroupMetrics:
    """The metrics of a result, and the observations that they describe."""

    table: pd.DataFrame  # group labels x metrics
    default_names: list[str]  # the metrics that the result's key stands for
    groupby: list[str]
    obs_mask: Array
    argument: str  # of the tool, which names `groupby`


def read_group_metrics(container: Container, key: str) -> GroupMetrics:
    """Read the per-group metrics of a result of `GROUP_METRIC_METHODS`."""
    entry = read_result(container, key)
    if entry["method"] == "ccd_cmd":
        table = entry["coherence"].astype({"group": str}).set_index("group")[["cfd", "iov", "coherence"]]
        is_embedded = np.isfinite(container.get_numeric_column(f"{key}_distance"))
        return GroupMetrics(table, ["cfd", "iov"], as_names(entry["params"]["groupby"]), is_embedded, "groupby")
    if entry["method"] == "spatial_correlation":
        rows = entry["summary"].copy()
        rows.loc[~rows["well_fitted"], ["l1", "l2"]] = np.nan
        suffixes = {"correlation": "", "l1": ":l1", "l2": ":l2"}
    else:
        rows, suffixes = entry["samples"], {"effect": ""}
    rows = rows.astype({"sample": str, "source": str, "target": str})
    rows["pair"] = rows["source"] + "~" + rows["target"]
    tables = [
        rows.pivot(index="sample", columns="pair", values=metric)[rows["pair"].unique()].add_suffix(suffix)
        for metric, suffix in suffixes.items()
    ]
    groupby = as_names(entry["input"]["sample_key"])
    is_labelled = container.get_groups(groupby, missing=True).codes >= 0
    return GroupMetrics(pd.concat(tables, axis=1), list(tables[0]), groupby, is_labelled, "sample_key")
