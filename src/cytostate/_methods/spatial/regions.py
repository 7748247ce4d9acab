"""Point-in-polygon labels and signed distances for overlapping regions."""

import numpy as np
import shapely
from scipy.spatial import KDTree

from cytostate._numerics.blocks import Array
from cytostate._numerics.parallel import ThreadExecutor

_N_SEGMENTS = 20_000  # the borders are cut into about this many segments
_CHUNK_SIZE = 100_000


def locate_points(points: Array, polygons: Array, classes: Array, executor: ThreadExecutor) -> tuple[Array, Array]:
    """Return the class of each of `points` (n_points, 2), or -1, and its distance to the nearest border.

    `classes` holds the class code of each of the valid shapely `polygons`. Where they overlap, the smallest decides.
    Borders between polygons of one class do not count. Distances are negative inside a region.
    """
    codes, order = np.full(len(points), -1), np.argsort(points[:, 0])
    x, y = np.ascontiguousarray(points[order].T)
    by_area = np.argsort(-shapely.area(polygons), kind="stable")
    polygons, classes = polygons[by_area], classes[by_area]
    for polygon, code, (left, bottom, right, top) in zip(polygons, classes, shapely.bounds(polygons), strict=True):
        start, stop = np.searchsorted(x, left), np.searchsorted(x, right, side="right")
        candidates = start + np.flatnonzero((y[start:stop] >= bottom) & (y[start:stop] <= top))
        shapely.prepare(polygon)
        codes[order[candidates[shapely.intersects_xy(polygon, x[candidates], y[candidates])]]] = code
    distances = _measure_border_distances(points, _find_class_borders(polygons, classes), executor)
    return codes, np.where(codes >= 0, -distances, distances)


def _find_class_borders(polygons: Array, classes: Array) -> Array:
    """Return the rings that bound each class, where a later polygon covers an earlier one."""
    tree = shapely.STRtree(polygons)
    visible = np.empty(len(polygons), dtype=object)
    for i, polygon in enumerate(polygons):
        overlapping = tree.query(polygon)
        visible[i] = polygon.difference(shapely.union_all(polygons[overlapping[overlapping > i]]))
    areas = [shapely.union_all(visible[classes == code]) for code in np.unique(classes)]
    return shapely.get_rings(shapely.get_parts(areas))


def _measure_border_distances(points: Array, rings: Array, executor: ThreadExecutor) -> Array:
    """Return each point's distance to the border segment with the nearest midpoint.

    This exceeds the exact distance by at most half a segment, and is ten times as fast as shapely's nearest query.
    """
    vertices, ring_indices = shapely.get_coordinates(
        shapely.segmentize(rings, shapely.length(rings).sum() / _N_SEGMENTS), return_index=True
    )
    is_segment = (np.diff(ring_indices) == 0) & np.diff(vertices, axis=0).any(axis=1)
    starts, steps = vertices[:-1][is_segment], np.diff(vertices, axis=0)[is_segment]
    # Sliding-midpoint splits keep queries far from the curve fast.
    tree = KDTree(starts + steps / 2, leafsize=32, balanced_tree=False, compact_nodes=False)

    def measure_chunk(chunk: Array) -> Array:
        nearest = tree.query(chunk)[1]
        offsets, step = chunk - starts[nearest], steps[nearest]
        along = np.clip((offsets * step).sum(axis=1) / np.square(step).sum(axis=1), 0, 1)
        return np.linalg.norm(offsets - along[:, None] * step, axis=1)

    return np.concatenate(executor.map(measure_chunk, np.array_split(points, len(points) // _CHUNK_SIZE + 1)))
