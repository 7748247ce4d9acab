"""Plots of imaging markers: gates, the proliferation index, and marker combinations."""

from collections.abc import Sequence

import numpy as np
import pandas as pd
from matplotlib.artist import Artist
from matplotlib.lines import Line2D
from matplotlib.patheffects import withStroke
from matplotlib.ticker import NullLocator

from cytostate._api import public_function
from cytostate._data.container import Container, Data, Mask
from cytostate._domain.coordinates import SAMPLE
from cytostate._domain.marker_matrix import NORMALIZED, read_markers
from cytostate._domain.marker_names import find_markers, is_blank, is_dna
from cytostate._errors import InputError
from cytostate._results.store import EXCLUDED, read_result
from cytostate._validation import as_names, check_count

from ._core.colors import get_label_colors
from ._core.inputs import Selection, get_levels
from ._core.legends import add_legend, make_patch_handles, make_point_handle
from ._core.marks import compute_bar_plot_size, draw_stacked_bars
from ._core.palette import BLUE, FOREGROUND_COLOR, LIGHT_GREY, ORANGE
from ._core.panels import LINE_HEIGHT, AxesLike, Panels, PlotResult
from ._core.text import set_axis_labels, set_panel_title, set_row_labels

_STATES = {"arrested": "arrested", "non_proliferative": "non-proliferative", "proliferative": "proliferative"}
_MAX_MARKERS = 30
_MAX_LEGEND_SAMPLES = 10


@public_function
def gates(
    data: Data,
    markers: str | Sequence[str] | None = None,
    *,
    batches: Selection = None,
    key: str = NORMALIZED,
    ncols: int | None = None,
    mod: str | None = None,
    ax: AxesLike = None,
    show: bool = False,
) -> PlotResult:
    """Plot each marker's histogram on a log count axis, with the gates of :func:`~cytostate.pp.normalize_markers`.

    Samples are overlaid, each with its own gate. The subtitle gives the fraction of positive cells and any warning.

    Parameters
    ----------
    markers
        The markers to draw. By default all, the least certain gates first.
    batches
        The samples or batches to draw, if they were gated separately. By default all.

    Returns
    -------
    The axes, or the figure if there are several panels.

    Examples
    --------
    >>> import cytostate as cs
    >>> cells = cs.datasets.tissue(1000)
    >>> cs.pp.normalize_markers(cells)
    >>> figure = cs.pl.gates(cells, ["Ki67", "PCNA"])
    """
    container = Container(data, mod)
    entry = read_result(container, key, "normalize_markers", made_by="cs.pp.normalize_markers")
    table, histogram = entry["table"].reset_index(drop=True), entry["histogram"]
    if "batch" not in table.columns and batches is not None:
        raise InputError("These markers were gated without batches. Omit batches.")
    table = table.assign(batch=table["batch"].astype(str) if "batch" in table.columns else "Cells")
    labels = get_levels(table["batch"], batches)
    table, names = table[table["batch"].isin(labels)], get_levels(table["marker"])
    if markers is not None:
        names = [names[i] for i in find_markers(as_names(markers), names).values()]
    elif "confidence" in table.columns:
        confidence = table.groupby("marker", observed=True)["confidence"].mean()
        names = sorted(names, key=lambda name: (is_dna(name) or is_blank(name), confidence[name]))
    has_legend = 1 < len(labels) <= _MAX_LEGEND_SAMPLES
    palette = get_label_colors(container, entry["params"]["batch_key"] or SAMPLE, labels) if has_legend else None
    colors = dict(zip(labels, palette or [FOREGROUND_COLOR] * len(labels), strict=True))
    panels = Panels(ax, len(names), (1.7, 1.1), ncols=ncols)
    handles: dict[str, Artist] = {}
    for panel, name in zip(panels.axes, names, strict=True):
        rows = table[table["marker"] == name]
        for i, row in rows.iterrows():
            edges, color = histogram["edges"][i], colors[row["batch"]]
            style = {"fill": True, "color": "#cccccc"} if len(labels) == 1 else {"color": color, "baseline": None}
            alpha = 1 if has_legend or len(labels) == 1 else 0.25
            steps = panel.stairs(histogram["counts"][i], edges, alpha=alpha, **style)
            handles[row["batch"] if has_legend else "Cells"] = steps
            for side, side_color in (("negative", BLUE), ("positive", ORANGE)):
                if np.isfinite(curve := histogram[side][i]).any():
                    handles[side.title()] = panel.plot((edges[1:] + edges[:-1]) / 2, curve, c=side_color, lw=1.2)[0]
            panel.axvline(row["cutoff"], color=color, alpha=alpha, linewidth=1, linestyle="--")
        panel.set(ylim=(0.7, 2 * max(np.nanmax(histogram["counts"][rows.index]), 1)), yscale="log")
        panel.yaxis.set_minor_locator(NullLocator())
        panel.yaxis.set_major_formatter("{x:,.0f}")
        set_panel_title(panel, name, _format_gate_note(rows))
    panels.set_outer_labels("log2(intensity + 1)", "Cells")
    add_legend(panels.ax, [*handles.items(), ("Gate", Line2D([], [], color=FOREGROUND_COLOR, lw=1, ls="--"))])
    return panels.finish_plot(show)


def _format_gate_note(rows: pd.DataFrame) -> str:
    """Return the range of the positive fractions in one marker's rows, and their most frequent warning."""
    fractions = dict.fromkeys(f"{fraction:.1%}" for fraction in rows["positive_share"].agg(["min", "max"]))
    note, warnings = f"{' to '.join(fractions)} positive", rows["warning"].astype(str)
    if (counts := warnings[warnings != ""].value_counts()).empty:
        return note
    return f"{note}; {counts.index[0]}" + (f" in {counts.iloc[0]} of {len(rows)}" if len(rows) > 1 else "")


@public_function
def mpi(data: Data, key: str = "mpi", *, mod: str | None = None, ax: AxesLike = None, show: bool = False) -> PlotResult:
    """Plot each sample's fractions of the states of :func:`~cytostate.tl.mpi`, and its Ki-67-positive fraction.

    A black line gives the 95% interval of the proliferative fraction under shifts of the gates. The gap between a
    diamond and the top of the lowest bar is the fraction that Ki-67 alone misses. For the map of the states, call
    ``cs.pl.spatial(data, "mpi")``; for other groups, ``cs.pl.composition(data, "mpi", groupby)``.

    Parameters
    ----------
    key
        The name under which the index was stored.

    Returns
    -------
    The axes.

    Examples
    --------
    >>> import cytostate as cs
    >>> cells = cs.datasets.tissue(1000)
    >>> cs.pp.normalize_markers(cells)
    >>> cs.tl.mpi(cells)
    >>> ax = cs.pl.mpi(cells)
    """
    container = Container(data, mod)
    table = read_result(container, key, "mpi", made_by="cs.tl.mpi")["table"]
    by = table.columns[: table.columns.get_loc("n_cells")]
    fractions = table[list(_STATES)].rename(columns=_STATES).set_axis(table[by[0]] if len(by) else ["all"])
    colors = get_label_colors(container, key, fractions.columns)
    panels = Panels(ax, size=compute_bar_plot_size(len(fractions)))
    draw_stacked_bars(panels.ax, fractions, colors)
    entries: list[tuple[object, Artist]] = [*make_patch_handles(fractions.columns, colors)]
    if "proliferative_low" in table.columns:
        bounds = table["proliferative_low"], table["proliferative_high"]
        outline = withStroke(linewidth=2.4, foreground="white")
        panels.ax.vlines(np.arange(len(table)) + 0.2, *bounds, color="black", linewidth=1.2, path_effects=[outline])
        entries.append(("95% under gate shifts", make_point_handle("black", "|", ms=9, mew=1.2)))
    if table["ki67_positive"].notna().any():
        ki67 = panels.ax.scatter(
            range(len(table)),
            table["ki67_positive"],
            22,
            "white",
            marker="D",
            edgecolors=FOREGROUND_COLOR,
            lw=0.7,
            zorder=3,
        )
        entries.append(("Ki-67 positive", ki67))
    add_legend(panels.ax, entries)
    set_axis_labels(panels.ax, ", ".join(by[:1]), "Fraction of cells")
    return panels.finish_plot(show)


@public_function
def marker_combinations(
    data: Data,
    markers: Sequence[str] | None = None,
    n: int = 16,
    *,
    mod: str | None = None,
    layer: str | None = None,
    mask_obs: Mask = None,
    ax: AxesLike = None,
    show: bool = False,
) -> PlotResult:
    """Draw an UpSet plot of the number of cells that are positive for exactly each combination of markers.

    A marker is positive above 0 in the layer that :func:`~cytostate.pp.normalize_markers` wrote. Cells with a value
    that is missing or failed QC are left out.

    Parameters
    ----------
    markers
        Up to 30 markers. By default those of :func:`~cytostate.tl.mpi`, in the cells that it labelled.
    n
        The maximum number of combinations to draw, the most frequent first.

    Returns
    -------
    The figure, with the bars over the combinations.

    Examples
    --------
    >>> import cytostate as cs
    >>> cells = cs.datasets.tissue(1000)
    >>> cs.pp.normalize_markers(cells)
    >>> figure = cs.pl.marker_combinations(cells, ["Ki67", "PCNA", "MCM2"])
    """
    container = Container(data, mod)
    mask = container.get_obs_mask(mask_obs)
    if markers is None:
        entry = read_result(container, "mpi", "mpi", made_by="cs.tl.mpi, or name the markers,")
        markers = [*entry["proliferation"], *entry["arrest"]]
        mask &= (container.get_column("mpi") != EXCLUDED).to_numpy()
    indices = list(find_markers(as_names(markers), container.get_gene_names()).values())
    if not 0 < len(indices) <= _MAX_MARKERS:
        raise InputError(f"markers must name from 1 to {_MAX_MARKERS} markers; got {len(indices)}.")
    matrix = read_markers(container, indices, layer=layer, mask_obs=mask)
    values, bits = matrix.rows.collect(), 1 << np.arange(len(indices))
    positive = values[np.isfinite(values).all(axis=1)] > 0
    if not len(positive):
        raise InputError("No cell has a usable value for all of these markers. Pass fewer markers.")
    fractions = pd.Series(positive @ bits).value_counts(normalize=True).head(check_count("n", n, maximum=200))
    members = (fractions.index.to_numpy() & bits[:, None]) > 0

    heights = (1.6, LINE_HEIGHT * len(indices))
    panels = Panels(ax, 2, (max(1.2, 0.24 * len(fractions)), 1.0), ncols=1, heights=heights)
    bars, dots = panels.axes
    bar_container = bars.bar(range(len(fractions)), 100 * fractions, 0.7, color=BLUE)
    bars.bar_label(
        bar_container,
        [f"{round(fraction * len(positive)):,}" for fraction in fractions],
        padding=2,
        rotation=90,
        size="x-small",
    )
    bars.set_ylabel(f"% of {len(positive):,} cells")
    y, x = np.indices(members.shape)
    dots.scatter(x.ravel(), y.ravel(), 45, np.where(members.ravel(), FOREGROUND_COLOR, LIGHT_GREY), linewidths=0)
    for column, member in enumerate(members.T):
        dots.plot(x[member, column], y[member, column], color=FOREGROUND_COLOR, linewidth=1.2)
    set_row_labels(
        dots, [f"{name} ({fraction:.0%})" for name, fraction in zip(matrix.genes, positive.mean(axis=0), strict=True)]
    )
    dots.spines[:].set_visible(False)
    for panel in panels.axes:
        panel.set(xticks=[], xlim=(-0.6, len(fractions) - 0.4))
    return panels.finish_plot(show)
