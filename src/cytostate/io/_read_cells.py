"""Read tables of segmented cells from multiplexed imaging."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, Literal

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc
from anndata import AnnData
from pandas.api.types import union_categoricals

from cytostate._api import public_function
from cytostate._domain.coordinates import MICROMETRES, PIXELS, READ_CELLS, SAMPLE, SPATIAL
from cytostate._errors import InputError
from cytostate._messages import format_items, track_progress, warn_user
from cytostate._numerics.blocks import Array
from cytostate._results.keys import make_column_keys
from cytostate._validation import as_names, check_choice, check_positive

from ._cell_formats import CELL_FORMATS, COMPARTMENTS, MASK_SUFFIX, detect_cell_format, normalize_compartment
from ._cell_table import CellTable, read_cell_table
from ._table import Paths, TableFile, check_columns, name_files

_STEINBOCK_DIRECTORIES = ("intensities", "regionprops")
_BLOCK_ROWS = 4096  # a block of this many rows is transposed within the CPU cache


@public_function
def read_cells(
    paths: Paths,
    *,
    format: str | None = None,
    compartment: str | Mapping[str, str] | None = None,
    pixel_size: float | Mapping[str, float] | None = None,
    markers: Sequence[str] | None = None,
    coordinates: Sequence[str] | None = None,
    samples: str | None = None,
    statistic: str = "mean",
    layers: str | Sequence[str] | None = None,
    decimal: Literal[".", ","] | None = None,
    encoding: str = "utf-8-sig",
) -> AnnData:
    """Read single-cell tables of multiplexed imaging, as MCMICRO, QuPath, HALO and other tools export them.

    Parameters
    ----------
    paths
        One file, several, or a dict of sample names and files: CSV or TSV, gzipped or not, or a spreadsheet.
    format
        "mcmicro", "qupath", "halo", "inform", "steinbock", "cellprofiler", "codex" or "histocat". By default it is
        recognized from the column names; see :doc:`/reading`.
    compartment
        "nucleus", "cell", "cytoplasm" or "membrane", for all markers or by marker. By default the first that exists.
    pixel_size
        The micrometres per pixel, for all samples or by sample. It converts coordinates in pixels, but not areas.
    markers
        The markers or columns to read. By default all markers; required for a table of unknown format.
    coordinates
        The x and y columns, in place of the format's. They are in pixels, unless their names end in "µm" or "um".
    samples
        The column of sample names, in place of the format's. A file without one is one sample, named after the file.
    statistic
        The statistic to read, such as "mean" or "median".
    layers
        Compartments to store as layers too, such as "cytoplasm" for `pp.segmentation_qc`.
    decimal
        The decimal mark. Needed only if no number shows whether 1,234 has decimals or thousands.
    encoding
        The text encoding.

    Returns
    -------
    Raw intensities as float32 in `.X`, with NaN where a sample lacks a marker, and each marker's compartment in `.var`.
    `.obs` has `sample`, the morphology and the labels. `.obsm["spatial"]` has x and y, and
    `.uns["read_cells"]["unit"]` their unit, "µm" or "px".

    Examples
    --------
    >>> import tempfile
    >>> import cytostate as cs, pandas as pd
    >>> table = pd.DataFrame({"CellID": [1, 2], "KI67": [850.5, 90], "X_centroid": [10, 30], "Y_centroid": [8, 4]})
    >>> with tempfile.TemporaryDirectory() as directory:
    ...     table.to_csv(f"{directory}/core.csv", index=False)
    ...     adata = cs.io.read_cells(f"{directory}/core.csv", pixel_size=0.5)
    >>> list(adata.obs_names), adata.obsm["spatial"].tolist()
    (['core_1', 'core_2'], [[5.0, 4.0], [15.0, 2.0]])
    """
    check_choice("format", format, [None, *CELL_FORMATS])
    if coordinates is not None and len(as_names(coordinates)) != 2:
        raise InputError(f"coordinates must name two columns, x and y; got {coordinates!r}.")
    compartments = {None: compartment} | {name: name for name in map(normalize_compartment, as_names(layers))}
    tables = {}
    groups = _group_files(paths)
    for name, masks in track_progress(groups.items(), "Reading") if len(groups) > 1 else groups.items():
        files = {mask: TableFile(path, encoding, decimal) for mask, path in masks.items()}
        columns = [column for file in files.values() for column in file.names]
        check_columns([*as_names(coordinates), *as_names(samples)], columns, name)
        cell_format = CELL_FORMATS[format] if format else detect_cell_format(columns)
        cell_format = replace(cell_format, sample=(samples,)) if samples else cell_format
        if coordinates is not None:
            cell_format = replace(cell_format, x=(coordinates[0],), y=(coordinates[1],))
        tables[name] = read_cell_table(files, cell_format, as_names(markers), statistic, compartments)
    labels = _name_samples(tables, is_named=isinstance(paths, Mapping))
    xy, unit = _convert_coordinates(list(tables.values()), labels, pixel_size)
    var = _join_panels(tables)
    matrices = {layer: _stack_intensities(list(tables.values()), layer, var.index) for layer in compartments}
    x, var = matrices.pop(None), var.set_index("marker").rename_axis(None)
    if len(incomplete := var.index[np.isnan(x.sum(axis=0))]):
        warn_user(f"Some files, images or cells have no value for {format_items(incomplete)}: these are NaN in .X.")
    obs = pd.DataFrame(_join_obs(tables, labels), index=_name_cells(list(tables.values()), labels), copy=False)
    return AnnData(x, obs, var, obsm={SPATIAL: xy}, layers=matrices, uns={READ_CELLS: {"unit": unit}})


def _group_files(paths: Paths) -> dict[str, dict[str, Path]]:
    """Return the files of each export by their mask: MCMICRO writes one per mask, and steinbock one per directory."""
    groups: dict[Any, dict[str, Path]] = {}
    names: dict[Any, str] = {}
    for name, path in name_files(paths).items():
        match = MASK_SUFFIX.search(path.name)
        key: Any = name if isinstance(paths, Mapping) or not match else path.absolute().with_name(match["image"])
        masks = {normalize_compartment(match["compartment"]) if match else "": path}
        siblings = {
            directory: path.absolute().parent.parent / directory / path.name for directory in _STEINBOCK_DIRECTORIES
        }
        if path.absolute() in siblings.values() and all(map(Path.exists, siblings.values())):
            key, masks, name = siblings["intensities"], siblings, re.sub("(intensities|regionprops)_", "", name)
        elif duplicates := masks.keys() & groups.get(key, {}).keys():
            raise InputError(f"{path.name} and another file both measure the {duplicates.pop()}. Pass one of them.")
        elif match and key in groups:
            name = name.rpartition("_")[0]
        groups[key], names[key] = groups.get(key, {}) | masks, name
    # Joined masks are named after their image, without the segmentation module, if that name is unique.
    images = {key: name.partition("--")[0] if len(groups[key]) > 1 else name for key, name in names.items()}
    names = images if len(set(images.values())) == len(images) else names
    if len(set(names.values())) < len(names):
        raise InputError(f"The sample names {format_items(names.values())} are not unique. Rename the files.")
    order = [*COMPARTMENTS, *_STEINBOCK_DIRECTORIES, ""]
    return {names[key]: {mask: masks[mask] for mask in order if mask in masks} for key, masks in groups.items()}


def _name_samples(tables: Mapping[str, CellTable], *, is_named: bool) -> pd.Categorical:
    """Name the samples by image. Use the file's name if the user passed one, and as a prefix if images repeat."""
    parts = []
    for name, table in tables.items():
        images = table.images
        if images is None or (is_named and len(images.categories) <= 1):
            parts.append(pd.Categorical.from_codes(np.zeros(len(table.coordinates), dtype=np.int8), [name]))
            continue
        # HALO writes the path of an image, and CODEX writes region 10 as 10.0.
        shortened = [re.sub(r".*\\|(?<=\d)\.0$", "", label) for label in images.categories]
        images = images.rename_categories(shortened) if len(set(shortened)) == len(shortened) else images
        images = images.set_categories(images.categories.union([name], sort=False)).fillna(name)
        parts.append(images.remove_unused_categories())
    if not pd.Index([label for part in parts for label in part.categories]).is_unique:
        parts = [
            part.rename_categories([name if label == name else f"{name}_{label}" for label in part.categories])
            for name, part in zip(tables, parts, strict=True)
        ]
    return union_categoricals(parts)


def _convert_coordinates(tables: list[CellTable], samples: pd.Categorical, pixel_size: Any) -> tuple[Array, str]:
    coordinates = np.concatenate([table.coordinates for table in tables])
    is_in_pixels = np.concatenate([table.is_in_pixels for table in tables])
    if n_missing := np.count_nonzero(np.isnan(coordinates[:, 0] + coordinates[:, 1])):
        warn_user(f"{n_missing:,} rows have no coordinates. Remove them if they are not cells.")
    if pixel_size is None:
        if is_in_pixels.any() != is_in_pixels.all():
            raise InputError("Some images have coordinates in pixels and some in micrometres. Pass pixel_size.")
        return coordinates, PIXELS if is_in_pixels.any() else MICROMETRES
    sizes = np.ones(len(samples.categories))
    for code in np.unique(samples.codes[is_in_pixels]):
        size = pixel_size.get(samples.categories[code]) if isinstance(pixel_size, Mapping) else pixel_size
        sizes[code] = check_positive(f"The pixel_size of {samples.categories[code]!r}", size)
    return coordinates * np.where(is_in_pixels, sizes[samples.codes], 1)[:, None], MICROMETRES


def _join_panels(tables: Mapping[str, CellTable]) -> pd.DataFrame:
    """Return the first spelling and the compartment of each marker, indexed by normalized name."""
    panel: dict[str, dict[str, str]] = {}
    for name, table in tables.items():
        for key, (channel, _) in table.intensities[None].items():
            entry = panel.setdefault(key, {"marker": channel.marker, "compartment": ""})
            entry["compartment"] = entry["compartment"] or channel.compartment
            if channel.compartment not in ("", entry["compartment"]):
                raise InputError(
                    f"{channel.marker!r} is measured in the {channel.compartment} in {name}, but in the "
                    f"{entry['compartment']} in a previous file. Pass a compartment that all files have."
                )
    return pd.DataFrame(panel.values(), list(panel), ["marker", "compartment"])


def _stack_intensities(tables: list[CellTable], layer: str | None, keys: pd.Index) -> Array:
    matrix, offset = np.empty((sum(len(table.coordinates) for table in tables), len(keys)), dtype=np.float32), 0
    for table in tables:
        missing = None, np.broadcast_to(np.float32(np.nan), len(table.coordinates))
        columns = [table.intensities[layer].get(key, missing)[1] for key in keys]
        for start in range(0, len(table.coordinates), _BLOCK_ROWS):
            block = np.array([column[start : start + _BLOCK_ROWS] for column in columns]).T
            matrix[offset : (offset := offset + len(block))] = block
    return matrix


def _join_obs(tables: Mapping[str, CellTable], samples: pd.Categorical) -> dict[str, Any]:
    columns: list[Any] = [samples]
    names = list(dict.fromkeys(name for table in tables.values() for name in table.obs))
    for name in names:
        parts = [table.obs.get(name, np.broadcast_to(np.nan, len(table.coordinates))) for table in tables.values()]
        if all(isinstance(part, np.ndarray) for part in parts):
            columns.append(_cast_if_integer(np.concatenate(parts)))
        else:
            labels = union_categoricals(list(map(_to_categorical, parts)))
            is_integer = labels.categories.str.fullmatch(r"0|[1-9]\d{0,17}").all() and not labels.isna().any()
            columns.append(labels.categories.to_numpy(np.int64)[labels.codes] if is_integer else labels)
    return dict(zip(make_column_keys([SAMPLE, *names]), columns, strict=True))


def _cast_if_integer(values: Array) -> Array:
    is_integer = all(((part == np.floor(part)) & (abs(part) < 2**53)).all() for part in (values[:100], values))
    return values.astype(np.int64) if is_integer else values


def _to_categorical(values: Any) -> pd.Categorical:
    codes, levels = pd.factorize(values)
    labels = [level if isinstance(level, str) else repr(level).removesuffix(".0") for level in levels.tolist()]
    return pd.Categorical.from_codes(codes, pd.Index(labels, dtype=str))


def _name_cells(tables: list[CellTable], samples: pd.Categorical) -> pd.Index:
    """Return `<sample>_<cell id>`, or `<sample>_<row number>` if the ids are missing or not unique."""
    prefixes = pa.array(list(samples.categories), pa.string()).take(pa.array(samples.codes))
    candidates: list[list[Any]] = [[np.arange(1, len(table.coordinates) + 1) for table in tables]]
    if all(table.cell_ids is not None and not pd.isna(table.cell_ids).any() for table in tables):
        candidates.insert(
            0, [_cast_if_integer(t.cell_ids) if t.cell_ids.dtype == float else t.cell_ids for t in tables]
        )
    for ids in candidates:
        suffixes = pa.concat_arrays([pa.array(part).cast(pa.string()) for part in ids])
        if len((names := pc.binary_join_element_wise(prefixes, suffixes, "_")).unique()) == len(names):
            break
    return pd.Index(names.to_numpy(zero_copy_only=False))
