"""Scatter plots that scale to millions of points."""

from typing import Any

import numpy as np
from matplotlib.artist import allow_rasterization
from matplotlib.axes import Axes
from matplotlib.backend_bases import RendererBase
from matplotlib.collections import PathCollection
from matplotlib.markers import MarkerStyle
from matplotlib.transforms import IdentityTransform

from cytostate._numerics.blocks import Array

from .colors import Coloring, color_by_category
from .palette import GREY
from .panels import get_axes_size

_MAX_VECTOR_POINTS = 3000  # larger scatter plots are rasterized
_MIN_RASTERIZER_POINTS = 20_000
_MAX_RASTERIZER_RADIUS = 10  # pixels; the cost is quadratic in the radius


class Points(PathCollection):
    """A scatter plot that, if large, computes the topmost point of each pixel and maps only those to colors.

    Rasterization runs at draw time, so zooming and saving at any resolution work as for `PathCollection`.
    """

    @allow_rasterization
    def draw(self, renderer: RendererBase) -> None:
        """Rasterize a large collection of small markers; delegate all others to matplotlib."""
        radius = np.sqrt(self.get_sizes()[0]) / 2 * renderer.points_to_pixels(1.0)
        offsets = np.asarray(self.get_offsets())
        if (
            len(offsets) < _MIN_RASTERIZER_POINTS
            or radius > _MAX_RASTERIZER_RADIUS
            or not (self.get_visible() and self.get_rasterized())
        ):
            super().draw(renderer)
            return
        box = self.axes.bbox  # type: ignore[union-attr]
        pixels = self.get_offset_transform().transform(offsets)
        indices = _rasterize_indices(pixels[:, 0] - box.x0, pixels[:, 1] - box.y0, np.array(box.size), radius)
        image = np.zeros((*indices.shape, 4), dtype=np.uint8)
        values: Any = self.get_array()
        image[indices >= 0] = self.to_rgba(values[indices[indices >= 0]], self.get_alpha(), bytes=True)
        context = renderer.new_gc()
        context.set_clip_rectangle(box)
        renderer.draw_image(context, box.x0, box.y0, image)
        context.restore()
        self.stale = False


def draw_points(
    ax: Axes, xy: Array, coloring: Coloring | None = None, size: float | None = None, *, marker: str = "o", **style: Any
) -> Points:
    """Draw points in random order, so that no group hides another. Points with missing values are drawn first."""
    if coloring is None:
        coloring = color_by_category("", np.zeros(len(xy)), [""], [GREY])
    order = np.random.default_rng(0).permutation(len(xy))
    if not np.isfinite(xy).all():
        order = order[np.isfinite(xy[order]).all(axis=1)]
    if (missing := np.isnan(coloring.values)).any():
        order = order[np.argsort(~missing[order], kind="stable")]
    shape = MarkerStyle(marker)
    points = Points(
        [shape.get_path().transformed(shape.get_transform())],
        sizes=[choose_point_size(ax, len(order)) if size is None else size],
        offsets=(xy := xy.take(order, axis=0)),
        offset_transform=ax.transData,
        array=coloring.values[order],
        cmap=coloring.cmap,
        norm=coloring.norm,
        rasterized=len(order) > _MAX_VECTOR_POINTS,
        **{"linewidths": 0, "edgecolors": "none"} | style,
    )
    points.set_transform(IdentityTransform())
    points.set_in_layout(False)  # the layout engine would otherwise measure every point
    ax.add_collection(points, autolim=False)
    if len(xy):
        ax.update_datalim([[x.min() for x in xy.T], [x.max() for x in xy.T]])
        ax.autoscale_view()
    return points


def choose_point_size(ax: Axes, n: int) -> float:
    """Return a marker area, in square points, at which `n` points fill `ax`."""
    return float(np.clip(1500 * get_axes_size(ax).min() ** 2 / max(n, 1), 0.3, 18))


def format_map_axes(ax: Axes) -> None:
    """Set an equal aspect ratio, and remove ticks and spines."""
    ax.set_aspect("equal", adjustable="datalim")
    ax.set(xticks=[], yticks=[])
    ax.spines[:].set_visible(False)
    ax.margins(0.03)


def _rasterize_indices(x: Array, y: Array, size: Array, radius: float) -> Array:
    """Return, per pixel, the index of the last point whose disc covers it, or -1: (height, width), bottom row first."""
    max_offset, (width, height) = int(radius), np.ceil(size).astype(int)
    pad = max_offset + 1  # points outside the view are clipped to border pixels that no disc overlaps
    columns = np.clip(x + pad, 0, width + 2 * pad - 1).astype(np.intp)
    rows = np.clip(y + pad, 0, height + 2 * pad - 1).astype(np.intp)
    centers = np.full((height + 2 * pad, width + 2 * pad), -1, dtype=np.int32)
    np.maximum.at(centers.ravel(), rows * centers.shape[1] + columns, np.arange(len(x), dtype=np.int32))
    indices = np.full((height, width), -1, dtype=np.int32)
    for dy in range(-max_offset, max_offset + 1):
        half_width = int(np.sqrt(radius**2 - dy**2))
        for dx in range(-half_width, half_width + 1):
            np.maximum(indices, centers[pad + dy : pad + dy + height, pad + dx : pad + dx + width], out=indices)
    return indices
