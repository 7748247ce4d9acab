"""Read the cells of one export: one file, or several files that describe the same cells."""

import os
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pandas as pd

from cytostate._domain.marker_names import find_markers, normalize_marker_name
from cytostate._errors import InputError
from cytostate._messages import format_items
from cytostate._numerics.blocks import Array

from ._cell_formats import COMPARTMENTS, GROUP_COLUMN, CellFormat, Channel, normalize_compartment
from ._table import ColumnType, TableFile

_MICROMETRE_SUFFIX = re.compile(r"[\W_]([µμu]m|microns)\W?$")


@dataclass(frozen=True)
class CellTable:
    """The cells of one export."""

    intensities: dict[str | None, dict[str, tuple[Channel, Array]]]  # by layer (None for .X) and normalized marker
    coordinates: Array  # (n_cells, 2), float64
    is_in_pixels: Array  # (n_cells,), bool
    cell_ids: Any
    images: Any
    obs: dict[str, Any]


def read_cell_table(
    files: Mapping[str, TableFile],
    cell_format: CellFormat,
    markers: list[str],
    statistic: str,
    compartments: dict[Any, Any],
) -> CellTable:
    """Read and join `files`, which are keyed by their mask. `compartments` gives the compartment of each layer."""
    source = " and ".join(file.path.name for file in files.values())
    fields = [(mask, file, j) for mask, file in files.items() for j in range(len(file.names))]
    names = [file.names[j] for _, file, j in fields]
    keys = list(map(normalize_marker_name, names))

    def find_columns(candidates: Sequence[str]) -> list[int]:
        return [i for name in map(normalize_marker_name, candidates) for i, key in enumerate(keys) if key == name]

    xs, ys, id_columns = find_columns(cell_format.x), find_columns(cell_format.y), find_columns(cell_format.cell_id)
    sample_columns = find_columns(cell_format.sample)[:1]
    if not xs or not ys:
        raise InputError(
            f"{source} has no coordinates named like {cell_format.x[0]!r} and {cell_format.y[0]!r}. Pass format= or "
            f"coordinates=; steinbock needs its directory 'regionprops'. The columns are {format_items(names, 60)}."
        )
    reserved = {*xs, *ys, *sample_columns}
    candidates = {
        i: cell_format.parse_channel(i, names[i], mask if mask in COMPARTMENTS else "")
        for i, (mask, file, j) in enumerate(fields)
        if names[i] and i not in reserved and i not in id_columns and not file.is_text[j]
    }
    channels = _select_markers(candidates, names, markers, statistic, source, cell_format)
    selected = {layer: _select_compartments(channels, name, statistic, source) for layer, name in compartments.items()}
    # Other statistics and compartments are skipped. An unselected column with a bare name may be a user's annotation.
    skipped = {c.index for c in channels} | {i for i, c in candidates.items() if c and c.marker != names[i]}
    skipped |= reserved | set(id_columns[1:] if len(files) > 1 else ())
    obs_columns = [i for i, name in enumerate(names) if name and i not in skipped]
    types: dict[int, ColumnType] = dict.fromkeys([*obs_columns, *id_columns], "auto")
    types |= dict.fromkeys([*xs, *ys], "float64")
    # The patients 1.1 and 1.10 differ only as text.
    types |= dict.fromkeys([*sample_columns, *(i for i in obs_columns if GROUP_COLUMN.fullmatch(keys[i]))], "text")
    for i in (channel.index for layer in selected.values() for channel in layer):
        types[i] = "float32" if fields[i][1].is_numeric[fields[i][2]] else "auto"
    values = _read_joined_columns(files, types, id_columns)
    for column, pattern in cell_format.non_cells:
        for labels in map(values.get, find_columns([column])):
            if isinstance(labels, pd.Categorical) and (is_other := labels.categories.str.fullmatch(pattern)).any():
                is_cell = ~labels.isin(labels.categories[is_other])
                values = {i: array[is_cell] for i, array in values.items()}
    if not len(values[xs[0]]):
        raise InputError(f"{source} has no cells. In QuPath, set the export type to cells or detections.")
    pairs = [np.column_stack([values[x], values[y]]) for x, y in zip(xs, ys, strict=False)]
    coordinates = np.mean(pairs, axis=0) if cell_format.has_bounding_box else pairs[0]
    is_in_pixels = np.full(len(coordinates), not _MICROMETRE_SUFFIX.search(names[xs[0]]))
    is_in_pixels &= not any(name.endswith(cell_format.micrometre_suffixes) for name in names)
    for x, pair in zip(xs[1:], pairs[1:], strict=False):  # for images or masks that lack the first pair of columns
        is_missing = np.isnan(coordinates[:, 0]) & ~np.isnan(pair[:, 0])
        coordinates[is_missing], is_in_pixels[is_missing] = pair[is_missing], not _MICROMETRE_SUFFIX.search(names[x])
    # A column whose first values are missing may contain labels.
    obs_columns += [c.index for c in selected[None] if isinstance(values[c.index], pd.Categorical)]
    obs: dict[str, Any] = {}
    for i in obs_columns:
        obs[f"{names[i]}_{fields[i][0] or i}" if names[i] in obs else names[i]] = values[i]
    intensities = {layer: _merge_channels(layer_channels, values) for layer, layer_channels in selected.items()}
    cell_ids, images = (values[indices[0]] if indices else None for indices in (id_columns, sample_columns))
    return CellTable(intensities, coordinates, is_in_pixels, cell_ids, images, obs)


def _select_markers(
    candidates: Mapping[int, Channel | None],
    names: list[str],
    markers: list[str],
    statistic: str,
    source: str,
    cell_format: CellFormat,
) -> list[Channel]:
    """Return the channels of `markers`, which are marker or column names, or else all channels."""
    channels = list(filter(None, candidates.values()))
    prefix = os.path.commonprefix([c.marker for c in channels]) if cell_format.has_image_prefix else ""  # noqa: RUF071
    if len(prefix) > 3 and all(c.marker[len(prefix) :][:1].isalpha() for c in channels):
        channels = [replace(c, marker=c.marker.removeprefix(prefix)) for c in channels]
    if not markers and not channels:
        raise InputError(
            f"{source} has no intensity columns in a known format. Pass format=, or name them with markers=. "
            f"Candidates: {format_items((names[i] for i in candidates), 100)}."
        )
    if not markers:
        return channels
    parsed = {c.marker for c in channels}
    by_name = [i for i in candidates if names[i] not in parsed and (names[i] in markers or not parsed)]
    channels += [Channel(i, names[i], "", normalize_marker_name(statistic)) for i in by_name]
    available = list({c.key: c for c in reversed(channels)}.values())[::-1]
    keys = [available[j].key for j in find_markers(markers, [c.marker for c in available]).values()]
    return [c for key in keys for c in channels if c.key == key]


def _select_compartments(
    channels: list[Channel], compartment: str | Mapping[str, str] | None, statistic: str, source: str
) -> list[Channel]:
    """Return the channels with `statistic` in each marker's requested or default compartment."""
    channels, all_channels = [c for c in channels if c.statistic == normalize_marker_name(statistic)], channels
    if not channels:
        statistics = format_items(dict.fromkeys(c.statistic for c in all_channels))
        raise InputError(f"{source} has no {statistic} intensity of any marker. Its statistics are: {statistics}.")
    markers = {c.key: c.marker for c in channels}
    if isinstance(compartment, Mapping):
        requested = {
            [*markers][j]: compartment[name] for name, j in find_markers(compartment, markers.values()).items()
        }
    else:
        requested = dict.fromkeys(markers, compartment) if compartment else {}
    for key, marker in markers.items():
        available = list(dict.fromkeys(c.compartment for c in channels if c.key == key))
        default = min(available, key=[*COMPARTMENTS, ""].index)
        requested[key] = name = normalize_compartment(requested[key]) if key in requested else default
        if name not in available:
            location = f"only in {format_items(available)}" if any(available) else "in no named compartment"
            raise InputError(f"In {source}, {marker!r} is measured {location}, not in {name!r}. Change compartment=.")
    return [c for key in markers for c in channels if c.key == key and c.compartment == requested[key]]


def _read_joined_columns(
    files: Mapping[str, TableFile], types: Mapping[int, ColumnType], id_columns: list[int]
) -> dict[Any, Any]:
    """Read columns by their index in the concatenated headers. Several files are outer-joined on their cell ids."""
    frames, offset = [], 0
    for file in files.values():
        file_types = {i - offset: types[i] for i in sorted(types) if 0 <= i - offset < len(file.names)}
        columns = {j + offset: values for j, values in file.read_columns(file_types).items()}
        if len(files) == 1:
            return columns
        ids = next((pd.Index(np.asarray(columns[i])) for i in id_columns if i in columns), None)
        if ids is None or not ids.is_unique:
            raise InputError(f"{file.path.name} has no unique cell ids, so it cannot be joined with the other masks.")
        frames.append(pd.DataFrame(columns, index=ids))
        offset += len(file.names)
    joined = pd.concat(frames, axis=1)
    joined[id_columns[0]] = pd.Categorical(joined.index) if joined.index.dtype != float else joined.index
    return {i: values.array if values.dtype == "category" else values.to_numpy() for i, values in joined.items()}


def _merge_channels(channels: list[Channel], values: Mapping[int, Any]) -> dict[str, tuple[Channel, Array]]:
    """Merge the columns of one marker if no cell has two values. Otherwise number them from 1, as MCMICRO does."""
    merged = []
    channels = [c for c in channels if isinstance(values[c.index], np.ndarray)]
    for key in dict.fromkeys(c.key for c in channels):
        group = [c for c in channels if c.key == key]
        arrays = [values[c.index] for c in group]
        if len(group) == 1 or np.isfinite(arrays).sum(axis=0).max() <= 1:
            merged.append((group[0], np.fmax.reduce(arrays) if len(group) > 1 else arrays[0]))
        else:
            merged += [(replace(c, marker=f"{c.marker}_{n}"), values[c.index]) for n, c in enumerate(group, start=1)]
    return {channel.key: (channel, array) for channel, array in merged}
