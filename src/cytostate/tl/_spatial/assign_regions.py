"""Annotated tissue regions as a label and a distance for each cell."""

import json
from collections.abc import Mapping
from os import PathLike
from pathlib import Path
from typing import Any, TypeAlias

import numpy as np
import pandas as pd
import shapely

from cytostate._api import public_function
from cytostate._data.container import Container, Data, Mask
from cytostate._domain.coordinates import MICROMETRES, fit_coordinate_map, read_coordinates, read_instances
from cytostate._errors import InputError, InputTypeError
from cytostate._messages import format_items
from cytostate._methods.spatial.regions import locate_points
from cytostate._numerics.blocks import Array
from cytostate._numerics.parallel import ThreadExecutor
from cytostate._results.serialization import serialize_params
from cytostate._results.store import EXCLUDED, Fields, Writer, expand_labels, expand_to_all_obs
from cytostate._validation import check_positive, make_key_error

OUTSIDE = "outside"
_UNCLASSIFIED = "unclassified"
_CLASS_PROPERTIES = ("classification", "class", "name", "label")
_QUPATH_DETECTIONS = ("detection", "cell", "tile", "PathDetectionObject", "PathCellObject", "PathTileObject")
_Feature: TypeAlias = tuple[Any, Mapping[str, Any], str]  # geometry, properties and default class name


@public_function
def assign_regions(
    data: Data,
    regions: Any,
    *,
    class_key: str | None = None,
    scale: float | None = None,
    sample_key: str | None = None,
    spatial_key: str = "spatial",
    mod: str | None = None,
    mask_obs: Mask = None,
    key_added: str = "roi",
    copy: bool = False,
    n_jobs: int | None = None,
) -> "Data | None":
    """Assign cells to annotated regions of interest (ROIs), and measure their distance to the region's border.

    A hole is not part of its polygon, and a point on a border is inside. Where regions overlap, the smallest one
    decides, so that a nested annotation is not lost. QuPath's detections, points and lines are ignored.

    Parameters
    ----------
    regions
        The path of a GeoJSON file as QuPath exports it, a GeoDataFrame such as an element of `SpatialData.shapes`,
        or a list of shapely polygons. For several samples, a dict of these by sample name.
    class_key
        The property or column that holds a region's class. By default the first of `classification`, `class`, `name`
        and `label` that it has. Without any, the class is a GeoDataFrame's index, or else "unclassified".
    scale
        The factor that converts the regions' unit to that of the cells. QuPath writes GeoJSON in pixels, so cells in
        micrometres need the pixel size. By default, the shapes of a SpatialData follow their transformations to the
        element that the table annotates, and other regions are in the unit of the cells.

    Returns
    -------
    `None`, or a changed copy. It sets:

    `.obs[key_added]`
        The region's class, or "outside". Cells of a sample that `regions` does not list are "excluded".
    `.obs["<key_added>_distance"]`
        The distance to the nearest border between classes, in the unit of the coordinates: negative inside a region
        and positive outside all. Its error is below 1/40,000 of the total length of the sample's borders.

    Examples
    --------
    >>> import cytostate as cs, shapely
    >>> cells = cs.datasets.tissue(1000, n_samples=1)
    >>> cs.tl.assign_regions(cells, [shapely.box(0, 0, 100, 100)])
    >>> list(cells.obs["roi"].cat.categories)
    ['unclassified', 'outside']
    """
    params = serialize_params(locals() | {"regions": str(regions) if isinstance(regions, str | PathLike) else object()})
    if scale is not None:
        check_positive("scale", scale)
    container, executor = Container(data, mod), ThreadExecutor(n_jobs)
    output_fields = [f"obs/{key_added}", f"obs/{key_added}_distance"]
    writer = Writer(container, key_added, "assign_regions", copy=copy, output_fields=output_fields)
    mask = container.get_obs_mask(mask_obs)
    coordinates = read_coordinates(container, mask, sample_key, spatial_key)
    members = dict(zip(coordinates.samples.labels, coordinates.samples.get_member_indices(), strict=True))
    shapes = {}
    for sample, source in _pair_with_samples(regions, members).items():
        affine = np.eye(3, 2) * (scale or 1)
        is_element = "transform" in getattr(source, "attrs", ()) and read_instances(container) is not None
        if scale is None and is_element:
            from spatialdata import transform

            rows, points = np.flatnonzero(mask)[members[sample]], coordinates.points[members[sample]]
            system, affine = fit_coordinate_map(container, rows, points, source)
            source = transform(source, to_coordinate_system=system)
        features = _list_features(source)
        is_qupath = any(_get_object_type(properties) for _, properties, _ in features)
        if is_qupath and scale is None and coordinates.origin["unit"] == MICROMETRES and not is_element:
            raise InputError(
                f"The cells are in {MICROMETRES}, but QuPath writes regions in pixels. Pass the pixel size as scale, "
                "or scale=1 if the regions were converted."
            )
        shapes[sample] = _build_polygons(features, class_key, affine)
    classes = pd.Index([*(name for _, names in shapes.values() for name in names), OUTSIDE]).unique()
    if EXCLUDED in classes:
        raise InputError(
            f"The class {EXCLUDED!r} is reserved for cells outside mask_obs or regions. Rename those regions."
        )
    codes, distances = np.full(mask.sum(), -1), np.full(mask.sum(), np.nan)
    for sample, (polygons, names) in shapes.items():
        points = coordinates.points[members[sample]]
        sample_codes, distances[members[sample]] = locate_points(points, polygons, classes.get_indexer(names), executor)
        if (sample_codes < 0).all():
            cell_bounds = np.round([*points.min(axis=0), *points.max(axis=0)]).tolist()
            raise InputError(
                f"No cell of the sample {sample!r} lies in a region: the cells' bounds are {cell_bounds}, and the "
                f"regions' {shapely.total_bounds(polygons).round().tolist()}. If their units differ, pass scale=."
            )
        codes[members[sample]] = np.where(sample_codes < 0, classes.get_loc(OUTSIDE), sample_codes)
    columns = {
        key_added: expand_labels(codes, list(classes), mask),
        f"{key_added}_distance": expand_to_all_obs(distances, mask),
    }
    return writer.write(Fields(uns={"input": coordinates.origin}, obs=columns), params)


def _pair_with_samples(regions: Any, members: Mapping[str, Array]) -> dict[str, Any]:
    if not isinstance(regions, Mapping) or regions.get("type") in ("FeatureCollection", "Feature"):
        if len(members) > 1:
            raise InputError(
                f"The cells come from {len(members)} samples ({format_items(members)}), each with its own coordinates. "
                "Pass regions as a dict by sample name, or select one sample with mask_obs."
            )
        return dict.fromkeys(members, regions)
    if unknown := [name for name in regions if str(name) not in members]:
        raise make_key_error(unknown[0], "the samples", members, "Name the column of samples with sample_key.")
    return {str(name): source for name, source in regions.items()}


def _build_polygons(features: list[_Feature], class_key: str | None, affine: Array) -> tuple[Array, list[str]]:
    """Return the valid polygons of the annotations, mapped by `affine` (3, 2), and their class names."""
    polygons, names = [], []
    for geometry, properties, default_name in features:
        if geometry is None or _get_object_type(properties) in _QUPATH_DETECTIONS:
            continue
        if geometry.geom_type == "Point" and "radius" in properties:  # a circle of SpatialData
            geometry = geometry.buffer(properties["radius"])
        # Freehand outlines are often self-intersecting.
        polygon = shapely.make_valid(shapely.force_2d(geometry), method="structure", keep_collapsed=False)
        if polygon.area > 0:
            polygons.append(polygon)
            names.append(_get_class_name(properties, class_key))
            if names[-1] is None and class_key is None:
                names[-1] = default_name
    if not polygons:
        raise InputError("regions holds no polygon. Export the annotations, not the detections, points or lines.")
    if not any(names):
        raise InputError(f"No region has the property class_key={class_key!r}.")
    mapped = shapely.transform(np.array(polygons, dtype=object), lambda xy: xy @ affine[:2] + affine[2])
    return mapped, [name or _UNCLASSIFIED for name in names]


def _list_features(source: Any) -> list[_Feature]:
    if isinstance(source, str | PathLike):
        try:
            source = json.loads(Path(source).expanduser().read_bytes())
        except ValueError as error:
            raise InputError(f"{str(source)!r} is not an uncompressed GeoJSON file: {error}.") from error
    if isinstance(source, pd.DataFrame) and hasattr(source, "geometry"):
        has_classes = source.columns.isin(_CLASS_PROPERTIES).any()
        default_names = [_UNCLASSIFIED if has_classes else str(name) for name in source.index]
        return list(zip(source.geometry, source.to_dict("records"), default_names, strict=True))
    if isinstance(source, Mapping):
        source = source.get("features", [source])
    features: list[_Feature] = []
    for item in [source] if isinstance(source, shapely.Geometry) else source:
        if isinstance(item, shapely.Geometry):
            features.append((item, {}, _UNCLASSIFIED))
        elif not isinstance(item, Mapping):
            raise InputTypeError(f"regions must hold GeoJSON features or shapely polygons; got {type(item).__name__}.")
        elif geometry := item.get("geometry", item):
            properties = {"id": item.get("id"), **(item.get("properties") or {})}
            features.append((shapely.geometry.shape(geometry), properties, _UNCLASSIFIED))
    return features


def _get_object_type(properties: Mapping[str, Any]) -> str | None:
    """Return the type of a QuPath object, which version 0.2 writes as its id, or `None` for another feature."""
    identifier = str(properties.get("id"))
    return properties.get("objectType", properties.get("object_type", identifier if identifier[:4] == "Path" else None))


def _get_class_name(properties: Mapping[str, Any], class_key: str | None) -> str | None:
    for key in _CLASS_PROPERTIES if class_key is None else [class_key]:
        value = properties.get(key)
        if isinstance(value, str) and value.startswith("{"):  # geopandas reads QuPath's classification as JSON text
            value = json.loads(value)
        if isinstance(value, Mapping):
            value = value.get("name") or ": ".join(value.get("names", ()))
        if pd.notna(value) and value != "":
            return str(value)
    return None
