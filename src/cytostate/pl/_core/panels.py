"""Create or adopt the axes of a plot, and lay out its figure."""

from collections.abc import Sequence
from functools import partial
from typing import Any, TypeAlias

import matplotlib.pyplot as plt
import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure, FigureBase
from matplotlib.layout_engine import ConstrainedLayoutEngine

from cytostate._errors import InputError
from cytostate._numerics.blocks import Array
from cytostate._validation import check_count

AxesLike: TypeAlias = "Axes | Sequence[Axes] | Array | FigureBase | None"
PlotResult: TypeAlias = Axes | Figure

LINE_HEIGHT = 0.19  # inches per line of small text
MAX_PANELS = 200
_PADDING = 0.06  # inches


class Panels:
    """A grid of axes, one per panel, in row-major order.

    `size` is that of each panel's data area, in inches at a 10-point font. A new figure is enlarged to fit the labels.
    The layout of a user's figure is not changed.
    """

    def __init__(
        self,
        ax: AxesLike,
        n: int = 1,
        size: tuple[float, float] = (3.0, 3.0),
        *,
        ncols: int | None = None,
        heights: Sequence[float] | None = None,
        sharex: bool = False,
        sharey: bool = False,
    ) -> None:
        if not 0 < n <= MAX_PANELS:
            raise InputError(
                f"This plot would have {n:,} panels, but must have 1 to {MAX_PANELS}. Change the selection."
            )
        user_axes = None if ax is None or isinstance(ax, FigureBase) else list(np.ravel(np.asarray(ax, dtype=object)))
        if user_axes is not None and len(user_axes) != n:
            raise InputError(
                f"This plot has {n} panels, but ax has {len(user_axes)}. Pass {n} axes, or a figure or subfigure to "
                "fill, or change the selection."
            )
        max_columns = choose_column_count(n) if ncols is None else check_count("ncols", ncols)
        self.ncols = min(n, max_columns) if user_axes is None else _count_columns(user_axes)
        self.nrows = -(-n // self.ncols)
        self._data_size = np.multiply(size, (self.ncols, sum(heights) if heights else self.nrows)) * get_font_scale()
        self._is_new_figure = ax is None
        if ax is None:
            ax = plt.figure(figsize=tuple(self._data_size), layout="none")
            ax.subplots_adjust(0, 0, 1, 1, 0, 0)
        if isinstance(ax, FigureBase):
            grid = ax.subplots(
                self.nrows, self.ncols, squeeze=False, height_ratios=heights, sharex=sharex, sharey=sharey
            ).ravel()
            for unused in grid[n:]:
                unused.remove()
            for panel in grid[n - self.ncols : n]:
                panel.tick_params(labelbottom=True)
            self.axes: list[Axes] = list(grid[:n])
        elif user_axes is not None:
            self.axes = user_axes
        for panel in self.axes:
            panel.grid(False)
            panel.spines[["top", "right"]].set_visible(False)
            panel.tick_params(labelsize="small", length=2.5)

    @property
    def ax(self) -> Axes:
        """The top right panel, to which a shared legend is attached. Most plots have no other."""
        return self.axes[self.ncols - 1]

    def set_outer_labels(self, x: str | None = None, y: str | None = None) -> None:
        """Set the x label of the bottom row and the y label of the left column."""
        for panel in self.axes[-self.ncols :]:
            panel.set_xlabel(x or panel.get_xlabel())
        for panel in self.axes[:: self.ncols]:
            panel.set_ylabel(y or panel.get_ylabel())

    def finish_plot(self, show: bool) -> PlotResult:
        """Lay out and display the plot, and return its axes, or the figure if it has several panels."""
        figure: Any = self.ax.figure.figure  # the root figure of a subfigure
        if self._is_new_figure:
            self._resize_to_fit_labels(figure)
        if len(self.axes) > 1:
            return show_figure(figure, show)
        if show:
            plt.show()
        return self.ax

    def _resize_to_fit_labels(self, figure: Figure) -> None:
        """Enable constrained layout, and enlarge the figure by its margins so that the panels keep their size."""
        # Start from an upper estimate, since constrained layout fails if the margins do not fit.
        counts = np.array([self.ncols, self.nrows])
        margins = np.maximum(figure.get_tightbbox().size - self._data_size, 0) + 2 * _PADDING
        size = self._data_size + margins * counts + 0.5 * (counts - 1)
        figure.set_size_inches(*size)
        # Axes with a fixed aspect ratio are measured correctly only if they already fill their grid cell.
        figure.subplots_adjust(0, 0, *(self._data_size / size))
        figure.set_layout_engine(engine := ConstrainedLayoutEngine(w_pad=_PADDING, h_pad=_PADDING, wspace=0, hspace=0))
        engine.execute(figure)
        fractions = np.array([panel.get_position(original=True).size for panel in self.axes])
        used = np.array([fractions[: self.ncols, 0].sum(), fractions[:: self.ncols, 1].sum()])
        figure.set_size_inches(*(self._data_size + (1 - used) * size))


def show_figure(figure: Figure, show: bool) -> Figure:
    """Call `pyplot.show` if `show`, and return `figure`. A notebook displays the figure once, when the cell ends."""
    if plt.get_backend().endswith("inline"):
        # IPython calls this when it displays a cell's value. The backend does not display a closed figure again.
        vars(figure)["_repr_html_"] = partial(plt.close, figure)
    elif show:
        plt.show()
    return figure


def choose_column_count(n: int) -> int:
    """Return the number of columns of a grid that is slightly wider than tall and has few empty cells."""
    rows = -(-n // max(4, int(np.ceil(np.sqrt(1.5 * n)))))
    return -(-n // rows)


def get_font_scale() -> float:
    """Return the font size relative to 10 points, for which all sizes are specified."""
    return plt.rcParams["font.size"] / 10


def get_axes_size(ax: Axes) -> Array:
    """Return the width and height of `ax` in inches."""
    return np.divide(ax.bbox.size, ax.figure.dpi)


def _count_columns(axes: list[Axes]) -> int:
    """Return the number of axes in the first row of a user's grid."""
    return next((i for i, ax in enumerate(axes) if ax.bbox.y1 <= axes[0].bbox.y0 + 1), len(axes))
