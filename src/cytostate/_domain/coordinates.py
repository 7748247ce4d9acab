"""Spatial coordinates of cells, and the samples that each define one coordinate system."""

import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd

from cytostate._data.container import Container, Groups, is_spatialdata
from cytostate._errors import InputError
from cytostate._messages import format_items
from cytostate._numerics.blocks import Array

SAMPLE = "sample"  # the .obs column that io.read_cells writes
SPATIAL = "spatial"
READ_CELLS = "read_cells"  # the .uns entry that holds the unit of .obsm["spatial"]
MICROMETRES, PIXELS, UNKNOWN_UNIT = "µm", "px", "coordinate units"
_UNIT_KEY = "spatial_unit"  # the .uns entry in which users state the unit

_SAMPLE_COLUMN = re.compile(r"sample|(sample|library|image)[ _.]?id", re.IGNORECASE)


@dataclass(frozen=True)
class Coordinates:
    """The coordinates and samples of the selected cells."""

    points: Array  # (n_cells, 2) float64
    samples: Groups
    origin: dict[str, str | None]  # the keys and the unit, stored with the result


def read_coordinates(container: Container, mask: Array, sample_key: str | None, spatial_key: str) -> Coordinates:
    """Read the two-dimensional coordinates and the samples of the cells in `mask`."""
    if spatial_key == SPATIAL and SPATIAL not in container.adata.obsm and is_spatialdata(container.data):
        points = _read_element_centroids(container, mask)
    else:
        points = container.get_embedding(spatial_key, mask, hint="Name the cells' coordinates with spatial_key=.")
    if points.shape[1] != 2:
        raise InputError(
            f".obsm[{spatial_key!r}] has {points.shape[1]} columns, but x and y are needed. "
            "Store those two under another key, and name sections with sample_key."
        )
    if max(points.max(), -points.min()) > 1e15:
        raise InputError(f".obsm[{spatial_key!r}] has coordinates beyond 1e15. Leave their cells out with mask_obs.")
    sample_key = resolve_sample_key(container, sample_key)
    origin = {"spatial_key": spatial_key, "sample_key": sample_key, "unit": get_spatial_unit(container, spatial_key)}
    return Coordinates(points.astype(np.float64, copy=False), container.get_groups(sample_key, mask), origin)


def resolve_sample_key(container: Container, sample_key: str | None) -> str | None:
    """Return `sample_key`, else the column that identifies samples by convention, else `None` for a single sample.

    Raises `InputError` if several such columns partition the observations differently, or if `.uns["spatial"]` lists
    several libraries and no column identifies them.
    """
    if sample_key is not None:
        return sample_key
    candidates, library_ids = list_sample_columns(container), _list_library_ids(container)
    codes = {name: pd.factorize(container.get_column(name))[0] for name in candidates}
    # A constant column does not contradict one that separates samples.
    varying = [name for name in candidates if (codes[name] != codes[name][:1]).any()]
    if any(not np.array_equal(codes[name], codes[varying[0]]) for name in varying[1:]):
        raise InputError(
            f"The columns {format_items(varying)} of .obs divide the observations into different samples. "
            "Pass the one whose groups each have one coordinate system as sample_key."
        )
    if not candidates and len(library_ids) > 1:
        raise InputError(
            f".uns['spatial'] lists the libraries {format_items(library_ids)}, but no column of .obs holds these "
            "names. Pass the column that identifies each observation's slide as sample_key."
        )
    return next(iter(varying or [name for name in candidates if (codes[name] >= 0).all()]), None)


def list_sample_columns(container: Container) -> list[str]:
    """Return the `.obs` columns that identify samples in cytostate, SpatialData, squidpy or scimap."""
    names = container.list_column_names()
    region_key = container.adata.uns.get("spatialdata_attrs", {}).get("region_key")
    columns = [name for name in names if name == region_key or _SAMPLE_COLUMN.fullmatch(str(name))]
    if len(library_ids := _list_library_ids(container)) > 1:  # squidpy's library_key can have any name
        columns += [
            name for name in names if name not in columns and container.get_column(name).isin(library_ids).all()
        ]
    return sorted(columns, key=lambda name: name != SAMPLE)


def _list_library_ids(container: Container) -> list[str]:
    libraries = container.adata.uns.get(SPATIAL)
    items = libraries.items() if isinstance(libraries, Mapping) else ()
    return [name for name, library in items if isinstance(library, Mapping)]


def get_spatial_unit(container: Container, spatial_key: str = SPATIAL) -> str | None:
    """Return the unit of `.obsm["spatial"]` as the user or `io.read_cells` recorded it; pixels for Visium."""
    if spatial_key != SPATIAL:
        return None
    uns = container.adata.uns
    if _UNIT_KEY in uns:
        return MICROMETRES if (unit := str(uns[_UNIT_KEY])) in ("um", "\N{GREEK SMALL LETTER MU}m") else unit
    is_visium = any(
        "spot_diameter_fullres" in uns[SPATIAL][name].get("scalefactors", ()) for name in _list_library_ids(container)
    )
    return uns.get(READ_CELLS, {}).get("unit", PIXELS if is_visium else None)


def has_coordinates(container: Container) -> bool:
    """Return whether the observations have `.obsm["spatial"]` or annotate the elements of a SpatialData."""
    return SPATIAL in container.adata.obsm or read_instances(container) is not None


def read_instances(container: Container) -> pd.MultiIndex | None:
    """Return the element and the instance that each row of a SpatialData table annotates, if it annotates any."""
    attributes = container.adata.uns.get("spatialdata_attrs")
    if attributes is None or not is_spatialdata(container.data):
        return None
    return pd.MultiIndex.from_arrays(
        [container.get_column(attributes[name]) for name in ("region_key", "instance_key")]
    )


def align_element_centroids(table: Container, mask: Array, onto: Container, onto_mask: Array, points: Array) -> Array:
    """Return the centroids of the masked rows of `table`, in the coordinates `points` of the masked rows of `onto`."""
    system, affine = fit_coordinate_map(onto, onto_mask, points, table.data[_get_instances(table)[mask][0][0]])
    return _read_element_centroids(table, mask, system) @ affine[:2] + affine[2]


def fit_coordinate_map(container: Container, rows: Array, points: Array, element: Any) -> tuple[str, Array]:
    """Return a coordinate system of `element`, and the affine map (3, 2) from it to the `points` of a table's `rows`.

    The map is fitted, since `.obsm["spatial"]` does not record which coordinate system it is in.
    """
    name = _get_instances(container)[rows][0][0]
    systems = [_list_coordinate_systems(element), _list_coordinate_systems(container.data[name])]
    if (system := next((system for system in systems[1] if system in systems[0]), None)) is None:
        raise InputError(
            f"The element {name!r} is in the coordinate systems {format_items(systems[1])}, and the other one in "
            f"{format_items(systems[0])}. Align them with spatialdata.transformations.set_transformation."
        )
    centroids = _read_element_centroids(container, rows, system)
    if np.array_equal(centroids, points):
        return system, np.eye(3, 2)
    return system, np.linalg.lstsq(np.column_stack([centroids, np.ones(len(points))]), points, rcond=None)[0]


def _get_instances(container: Container) -> pd.MultiIndex:
    if (instances := read_instances(container)) is None:
        raise InputError(f"The table {container.mod!r} has no .obsm['spatial'], and annotates no spatial element.")
    return instances


def _list_coordinate_systems(element: Any) -> list[str]:
    """Return the coordinate systems of a SpatialData element, with "global" first."""
    from spatialdata.transformations import get_transformation

    return sorted(get_transformation(element, get_all=True), key=lambda system: system != "global")


def _read_element_centroids(container: Container, rows: Array, system: str | None = None) -> Array:
    """Return the centroids (n_rows, 2) of the shapes or labels that the `rows` of a SpatialData table annotate."""
    from spatialdata import get_centroids

    instances = _get_instances(container)[rows]
    points = np.empty((len(instances), 2))
    for name in instances.unique(0):
        element, is_member = container.data[name], instances.get_level_values(0) == name
        centroids = get_centroids(element, system or _list_coordinate_systems(element)[0]).compute()
        points[is_member] = centroids.reindex(instances.get_level_values(1)[is_member])[["x", "y"]]
    if np.isnan(points).any():
        name = container.adata.obs_names[rows][np.isnan(points[:, 0])][0]
        raise InputError(f"The observation {name!r} has no shape or label in its element. Exclude it with mask_obs.")
    return points
