"""Color mappings for categorical and numeric values."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, cast

import numpy as np
import pandas as pd
from matplotlib import colormaps
from matplotlib.axes import Axes
from matplotlib.cm import ScalarMappable
from matplotlib.colors import Colormap, ListedColormap, Normalize, PowerNorm, to_hex

from cytostate._data.container import Container, is_mudata
from cytostate._numerics.blocks import Array
from cytostate._results.store import EXCLUDED, UNCOMMITTED

from .legends import add_colorbar, add_legend, make_point_handle
from .palette import GREY, INDIGO, LIGHT_GREY, RED, SKY, get_palette

MAX_CATEGORIES = 500
_RESERVED_COLORS = {UNCOMMITTED: GREY, EXCLUDED: LIGHT_GREY, "unclassifiable": "#777777", "other": GREY}
_RESERVED_COLORS |= {"arrested": RED, "non-proliferative": SKY, "proliferative": INDIGO}
_DIVERGING_MISSING_COLOR = "#8c8c8c"  # the center of the diverging colormap is light grey


def get_label_colors(
    container: Container, column: str | None, labels: Iterable[object], defaults: Mapping[str, str] | None = None
) -> list[str]:
    """Return a color per label: from scanpy's `.uns[f"{column}_colors"]`, else `defaults`, else the palette.

    The palette is assigned in category order, so a label has the same color in plots that omit other labels.
    """
    names = all_names = [str(label) for label in labels]
    stored_colors: dict[str, str] = {}
    if column is not None and container.has_column(column):
        categories = [str(name) for name in pd.Categorical(container.get_column(column)).categories]
        owner = (
            container.data
            if column not in container.adata.obs.columns and is_mudata(container.data)
            else container.adata
        )
        if len(colors := owner.uns.get(f"{column}_colors", ())) >= len(categories):
            stored_colors = dict(zip(categories, map(to_hex, colors), strict=False))
        all_names = categories if set(names) <= set(categories) else names
    reserved = [_RESERVED_COLORS[name] for name in all_names if name in _RESERVED_COLORS]
    color_by_name = (
        dict(zip(all_names, get_palette(len(all_names), reserved), strict=True))
        | _RESERVED_COLORS
        | dict(defaults or {})
        | stored_colors
    )
    return [color_by_name[name] for name in names]


@dataclass(frozen=True)
class Coloring:
    """Per-observation values with their color mapping. Categories are stored as float codes; NaN is missing."""

    name: str
    values: Array
    cmap: Colormap
    norm: Normalize
    categories: Sequence[str] | None = None
    unit: str = ""  # the colorbar label, if `name` is used as the panel title

    def __getitem__(self, rows: Any) -> "Coloring":
        return replace(self, values=self.values[rows])

    def add_legend_or_colorbar(self, ax: Axes, label: str | None = None) -> None:
        """Add a legend for categorical values, or a colorbar for numeric values."""
        label = self.name if label is None else label
        if self.categories is None:
            add_colorbar(ax, ScalarMappable(self.norm, self.cmap), label, self.values)
            return
        used_codes = np.flatnonzero(np.bincount(self.values[~np.isnan(self.values)].astype(np.intp)))
        entries = [(self.categories[i], make_point_handle(self.cmap(i))) for i in used_codes.tolist()]
        add_legend(
            ax, entries + [("missing", make_point_handle(LIGHT_GREY))] * bool(np.isnan(self.values).any()), label
        )


def color_by_category(name: str, codes: Array, categories: Sequence[object], colors: Sequence[str]) -> Coloring:
    """Create a categorical coloring from `codes`, in which -1 is missing."""
    cmap = ListedColormap(list(colors) or [LIGHT_GREY]).with_extremes(bad=LIGHT_GREY)
    values = np.where(codes < 0, np.float32(np.nan), codes.astype(np.float32))
    return Coloring(name, values, cmap, Normalize(-0.5, cmap.N - 0.5), [str(label) for label in categories])


def compress_skewed_values(coloring: Coloring) -> Coloring:
    """Use a square-root color scale if most values are positive and the median is in the lowest tenth of the range."""
    values = coloring.values[np.isfinite(coloring.values)]
    low, high = cast("tuple[float, float]", (coloring.norm.vmin, coloring.norm.vmax))
    if len(values) and low >= 0 and 0 < np.median(values) < low + 0.1 * (high - low):
        return replace(coloring, norm=PowerNorm(0.5, low, high))
    return coloring


def color_by_value(
    name: str, values: Array, cmap: Any = None, vmin: float | None = None, vmax: float | None = None
) -> Coloring:
    """Create a numeric coloring. The default limits exclude outliers, and are symmetric for signed values."""
    finite = values[np.isfinite(values)]
    low, high = 0.0, 1.0
    if len(finite):
        low, high = np.quantile(finite[:: max(1, len(finite) // 50_000)], [0.002, 0.998])
        if low == high or len(finite) < 1000:
            low, high = finite.min(), finite.max()
    is_diverging = low < 0 < high and cmap is None and vmin is None
    if is_diverging:
        high = max(-low, high) if vmax is None else vmax
        low = -high
    low, high = low if vmin is None else vmin, high if vmax is None else vmax
    colors = colormaps.get_cmap(cmap or ("coolwarm" if is_diverging else "viridis"))
    colors = colors.with_extremes(bad=_DIVERGING_MISSING_COLOR if is_diverging else LIGHT_GREY)
    return Coloring(name, values, colors, Normalize(low, high if high > low else low + 1))
