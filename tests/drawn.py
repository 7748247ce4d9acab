"""Read the data and labels back from a plot's artists."""

from itertools import combinations

import numpy as np
from matplotlib.colors import to_hex
from matplotlib.text import Text

from cytostate.pl._core.points import Points


def get_scatter_points(ax, layer=0):
    """Return a scatter plot as sorted rows of x, y and value."""
    artist = [child for child in ax.collections if isinstance(child, Points)][layer]
    return sort_points(np.asarray(artist.get_offsets()), artist.get_array().filled(np.nan))


def sort_points(*columns):
    rows = np.column_stack(columns).astype(np.float64)
    return rows[np.lexsort(np.round(rows, 5).T[::-1])]


def get_label_texts(texts):
    return [text.get_text().replace(r"\$", "$").replace("_\n", "_").replace("\n", " ") for text in texts]


def get_titles(figure):
    return get_label_texts(ax.title for ax in figure.axes)


def get_legend_colors(ax):
    legend = ax.get_legend()
    return dict(
        zip(get_label_texts(legend.get_texts()), (to_hex(h.get_color()) for h in legend.legend_handles), strict=True)
    )


def get_heatmap_values(ax):
    """Return the values of a heatmap, top row first."""
    assert ax.yaxis_inverted()
    return ax.collections[0].get_array()


def get_bar_heights(ax):
    """Return the heights of stacked bars, as bars x segments."""
    parts = [part for part in ax.collections if type(part).__name__ == "PolyCollection"]
    return np.array([[np.ptp(path.vertices[:, 1]) for path in part.get_paths()] for part in parts]).T


def assert_legible(artist):
    """Assert that all text is inside the figure, none is mathtext, and no two axis-aligned texts overlap."""
    figure, extents = artist.figure, {}
    draw = Text.draw

    def record_extent(text, renderer):
        if text.get_visible() and text.get_text().strip():
            extents[text] = Text.get_window_extent(text, renderer)
        draw(text, renderer)

    Text.draw = record_extent
    try:
        figure.canvas.draw()
    finally:
        Text.draw = draw
    assert extents
    for text, box in extents.items():
        assert "$" not in text.get_text().replace(r"\$", ""), text
        assert figure.bbox.padded(1).contains(*box.min), text
        assert figure.bbox.padded(1).contains(*box.max), text
    upright = [(text, box.padded(-1)) for text, box in extents.items() if text.get_rotation() % 90 == 0]
    for (one, box), (other, other_box) in combinations(upright, 2):
        assert not box.overlaps(other_box), (one, other)
