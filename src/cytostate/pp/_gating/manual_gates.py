"""Parse `gates=`: a dict, a gate table in a published layout, or the table of an earlier fit."""

import re
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np
import pandas as pd

from cytostate._domain.marker_names import find_markers, get_canonical_name, make_marker_error, normalize_marker_name
from cytostate._errors import InputError, InputTypeError
from cytostate._messages import format_items, logger
from cytostate._methods.imaging.normalization import Gate, signed_log2
from cytostate._numerics.blocks import Array
from cytostate._results.serialization import deserialize_param

from .gate_table import UNIMODAL_WARNING

MAX_LOG1P_INTENSITY = 23  # exceeds the natural logarithm of any 32-bit intensity
_COLUMN_PATTERNS = {
    "marker": r"(marker|channel)s?([\W_]?(id|name))?",
    "gate": r"(gate|threshold)s?([\W_]?value)?",
    "batch": r"(batch|sample|slide|image)([\W_]?(id|name))?",
}


def parse_gate_table(gates: Any, gate_scale: str | None, markers: Array) -> pd.DataFrame:
    """Return one row per gate, with the marker's column `index`, its raw `gate`, and its `batch` ("" for all).

    The table of an earlier fit keeps its other columns, among them `scale`.
    """
    gates = deserialize_param(gates)
    if gates is None or (isinstance(gates, Mapping) and not gates):
        return pd.DataFrame(columns=["marker", "index", "gate", "batch"])
    table = _convert_to_long_layout(gates, markers)
    if "scale" in table and gate_scale not in (None, "raw"):
        raise InputError("The gates of a stored table are raw intensities. Omit gate_scale.")
    names = table["marker"].unique()
    # A published table may cover a larger panel, whereas an unknown key of a dict is a mistake.
    indices = find_markers(names, markers, required=not isinstance(gates, pd.DataFrame))
    if not indices:
        raise make_marker_error(names, markers, "Pass gates for the markers of these data.")
    if unmatched := [name for name in names if name not in indices]:
        logger.info("Ignoring the gates of %s, which are not in .var_names.", format_items(unmatched))
    table = table[table["marker"].isin(indices)].dropna(subset="gate")
    return table.assign(
        index=table["marker"].map(indices),
        gate=_convert_to_raw(table["gate"].to_numpy(dtype=np.float64), gate_scale),
        batch=table["batch"].astype(str) if "batch" in table else "",
    )


def match_batches(names: pd.Series, labels: list[str]) -> pd.Series:
    """Map batch names to their index in `labels`, or NaN: exactly, or else without MCMICRO and image file suffixes."""
    stems = pd.Series(labels, dtype=object).map(_remove_file_suffix).drop_duplicates(keep=False)
    by_stem = names.map(_remove_file_suffix).map({stem: index for index, stem in stems.items()})
    exact = names.map({label: index for index, label in enumerate(labels)})
    return exact.where(exact.notna(), by_stem.where(~by_stem.isin(exact)))


def assign_gates(
    table: pd.DataFrame, labels: list[str], n_markers: int, *, has_batch_key: bool
) -> list[list[Gate | None]]:
    """Return the gates of `table` by marker and sample. Gates of a single unknown batch apply to every sample."""
    indices = match_batches(table["batch"], labels)
    unknown, is_stored = table["batch"][indices.isna()].unique(), "scale" in table
    is_default_fit = is_stored and "background" in table and "batch_key" not in table and not has_batch_key
    if len(unknown) > 1 and indices.isna().all() and is_default_fit:
        # New slides get the gate of the median slide of the earlier fit.
        table = table.sort_values("gate", kind="stable").groupby("index").apply(_get_median_row, include_groups=False)
        table, unknown = table.reset_index().assign(batch=""), [""]
    is_shared = len(unknown) == table["batch"].nunique() == 1
    if len(unknown) and not is_shared and (indices.isna().all() or (not is_stored and indices.nunique() < len(labels))):
        raise InputError(
            f"gates is given for the batches {format_items(unknown)}, but the data have {format_items(labels)}. "
            "Pass the batch_key that holds these names, or only the gates of one batch."
        )
    table = table.assign(sample=0 if is_shared else indices).dropna(subset="sample")
    if len(repeated := table["marker"][table.duplicated(["index", "sample"])]):
        raise InputError(f"gates holds several values for {format_items(repeated)}. Keep one, or add a column 'batch'.")
    gates: list[list[Gate | None]] = [[None] * len(labels) for _ in range(n_markers)]
    for row in table.to_dict("records"):
        gate = _restore_gate(row) if is_stored else Gate("manual", row["gate"])
        for sample in range(len(labels)) if is_shared else [int(row["sample"])]:
            gates[row["index"]][sample] = gate
    return gates


def _get_median_row(rows: pd.DataFrame) -> pd.Series:
    return rows.iloc[(len(rows) - 1) // 2]


def _restore_gate(row: Mapping[Any, Any]) -> Gate:
    """Return the gate of a stored row. A gate that the user has edited no longer counts as unimodal."""
    is_unimodal = row.get("warning") == UNIMODAL_WARNING and np.isclose(
        signed_log2(row["gate"]), row.get("cutoff", np.nan)
    )
    background = row.get("background", np.nan)
    return Gate(
        "stored", row["gate"], row["scale"], background if background < row["gate"] else np.nan, None, is_unimodal
    )


def _remove_file_suffix(name: str) -> str:
    return re.sub(r"--.*|(\.ome)?\.(tiff?|qptiff)$", "", name)


def _convert_to_long_layout(gates: Any, markers: Array) -> pd.DataFrame:
    """Return the columns `marker`, `gate` and optionally `batch`, from markers x slides, slides x markers or long."""
    if isinstance(gates, Mapping | pd.Series):
        gates = pd.Series(gates).rename("gate").rename_axis("marker").reset_index()
    if not isinstance(gates, pd.DataFrame):
        raise InputTypeError(
            f"gates must be a dict or a DataFrame, not {type(gates).__name__}. Read a file with pandas.read_csv."
        )
    # An unnamed integer index next to a column of labels only numbers the rows.
    has_text = not all(map(pd.api.types.is_numeric_dtype, gates.dtypes))
    is_row_number = isinstance(gates.index, pd.RangeIndex) or (has_text and pd.api.types.is_integer_dtype(gates.index))
    has_labelled_index = not {"marker", "markers"} & set(gates) and (gates.index.name is not None or not is_row_number)
    table = gates.reset_index() if has_labelled_index else gates
    roles = {
        role: next((name for name in table if re.fullmatch(pattern, str(name), re.IGNORECASE)), None)
        for role, pattern in _COLUMN_PATTERNS.items()
    }
    table = table.rename(columns={name: role for role, name in roles.items() if name is not None})
    if "marker" not in table:
        if "gate" in table or _count_markers(table.iloc[:, 0], markers) >= _count_markers(table.columns, markers):
            table = table.rename(columns={table.columns[0]: "marker"})
        elif "batch" in table or has_labelled_index or not pd.api.types.is_numeric_dtype(table.iloc[:, 0]):
            table = table if "batch" in table else table.rename(columns={table.columns[0]: "batch"})
            table = table.melt("batch", var_name="marker", value_name="gate")
        else:
            table = table.melt(var_name="marker", value_name="gate")
    if "gate" not in table:
        table = table.melt("marker", var_name="batch", value_name="gate")
    if not pd.api.types.is_numeric_dtype(table["gate"].infer_objects()):
        raise InputTypeError(
            f"Each gate must be a number; got {format_items(table['gate'])}. For batches, pass a DataFrame."
        )
    if roles["gate"] == "gate_value":  # napari-cell-gater writes 0 for a gate that was not set
        table = table.assign(gate=table["gate"].where(table["gate"] != 0))
    return table.assign(marker=table["marker"].astype(str)).reset_index(drop=True)


def _count_markers(names: Iterable[Any], markers: Array) -> int:
    """Count the `names` that equal a marker up to spelling; token matches would accept a slide named "1"."""
    keys = [
        {get_canonical_name(name) or normalize_marker_name(name) for name in map(str, items)}
        for items in (names, markers)
    ]
    return len(keys[0] & keys[1])


def _convert_to_raw(values: Array, gate_scale: str | None) -> Array:
    if not np.isfinite(values).all():
        raise InputError(f"Gates must be finite; got {format_items(values)}.")
    if gate_scale in (None, "raw"):
        return values
    natural = values * np.log(2) if gate_scale == "log2" else values
    if (natural > MAX_LOG1P_INTENSITY).any():
        raise InputError(f"A gate of {values.max():g} is too large for gate_scale={gate_scale!r}. Pass 'raw'.")
    # The margin exceeds the rounding error of the logarithm, so a value that equals its gate stays negative.
    return np.expm1(natural * (1 + 4 * np.finfo(np.float64).eps))
