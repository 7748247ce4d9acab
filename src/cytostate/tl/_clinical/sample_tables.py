"""Result tables shared by the sample-level tools."""

from collections.abc import Sequence
from typing import Any

import pandas as pd

from cytostate._domain.samples import Feature
from cytostate._numerics.statistics import compute_fdr


def describe_feature(feature: Feature) -> dict[str, Any]:
    """Return the columns that identify a feature in a result table."""
    return {"feature": feature.name, "key": feature.key, "component": feature.component}


def list_parent_keys(features: Sequence[Feature]) -> list[str]:
    """Return the keys of the results that wrote the features."""
    return list(dict.fromkeys(feature.key for feature in features if feature.key is not None))


def build_results_table(rows: Sequence[dict[str, Any]], columns: Sequence[str]) -> pd.DataFrame:
    """Build the table, with `fdr` after `pvalue` and a `note` that is empty unless the test is undefined."""
    table = pd.DataFrame(rows, columns=["feature", "key", "component", *columns, "note"])
    table.insert(table.columns.get_loc("pvalue") + 1, "fdr", compute_fdr(table["pvalue"].to_numpy(dtype=float)))
    return table.assign(note=[row.get("note", "") for row in rows])
