"""Plots of patient outcomes: survival curves, ROC curves and forest plots."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.ticker import LogLocator, MaxNLocator, NullLocator, StrMethodFormatter

from cytostate._api import public_function
from cytostate._data.container import Container, Data
from cytostate._numerics.blocks import Array
from cytostate._results.store import read_result
from cytostate._validation import as_names

from ._core.colors import get_label_colors
from ._core.inputs import Selection, filter_rows, get_levels, read_derived, resolve_selection
from ._core.legends import add_legend, make_point_handle
from ._core.marks import draw_band, draw_intervals, draw_reference_lines
from ._core.palette import FOREGROUND_COLOR, GREY, get_palette
from ._core.panels import LINE_HEIGHT, AxesLike, Panels, PlotResult, get_font_scale
from ._core.text import escape_and_wrap, format_pvalue, set_axis_labels, set_panel_title, set_row_labels

_MAX_BANDED_GROUPS = 3  # more bands would hide the curves


@public_function
def survival(
    data: Data,
    key: str = "survival",
    features: Selection = None,
    *,
    band: bool | None = None,
    ncols: int | None = None,
    mod: str | None = None,
    ax: AxesLike = None,
    show: bool = False,
) -> PlotResult:
    """Plot the Kaplan-Meier curves of :func:`~cytostate.tl.survival`, with numbers at risk and the log-rank test.

    The p-value is that of the curves in its panel; it is adjusted neither for covariates nor for the other features.
    :func:`effects` draws the Cox models.

    Parameters
    ----------
    features
        The features to draw, in a panel each. By default all.
    band
        Shade the 95% intervals. By default, for up to three curves.

    Returns
    -------
    The axes, or the figure if there are several panels.

    Examples
    --------
    >>> import cytostate as cs
    >>> cells = cs.datasets.tumours()
    >>> cs.tl.survival(cells, "group", time="months", event="died", sample_key="tumour")
    >>> ax = cs.pl.survival(cells)
    """
    container = Container(data, mod)
    entry = read_derived(container, key, "survival")
    names = _select_features(entry["table"][entry["table"]["feature"].isin(entry["curves"]["feature"])], features)
    panels = Panels(ax, len(names), (2.8, 2.1) if len(names) == 1 else (2.3, 1.8), ncols=ncols)
    for panel, name in zip(panels.axes, names, strict=True):
        rows = filter_rows(entry["curves"], feature=name)
        groups = get_levels(rows["group"])
        curves, colors = [filter_rows(rows, group=group) for group in groups], get_label_colors(container, name, groups)
        for curve, color in zip(curves, colors, strict=True):
            has_band = len(groups) <= _MAX_BANDED_GROUPS if band is None else band
            low, high = (curve[limit if has_band else "survival"] for limit in ("ci_low", "ci_high"))
            draw_band(panel, curve["time"], curve["survival"], low, high, color, step=True)
            censored = curve[curve["censored"] > 0]
            panel.plot(censored["time"], censored["survival"], "|", color=color, ms=4, mew=0.6)
        end = rows["time"].max() or 1
        ticks = np.array([tick for tick in MaxNLocator(5, steps=[1, 2, 5, 10]).tick_values(0, end) if tick <= end])
        panel.set(xticks=ticks, xlim=(0, 1.02 * end), ylim=(0, 1.02))
        pvalue = filter_rows(entry["table"], feature=name)["logrank_pvalue"].iloc[0]
        set_panel_title(panel, names[name], "" if np.isnan(pvalue) else f"Log-rank {format_pvalue(pvalue)}")
        set_axis_labels(panel, entry["params"]["time"], "Survival")
        _draw_risk_table(panel, ticks, groups, curves, colors)
    return panels.finish_plot(show)


@public_function
def roc(
    data: Data,
    key: str | Sequence[str] = "response",
    *,
    mod: str | None = None,
    ax: AxesLike = None,
    show: bool = False,
) -> PlotResult:
    """Plot the ROC curve of :func:`~cytostate.tl.response`, with the AUC and its 95% interval.

    Parameters
    ----------
    key
        The result, or several to compare.

    Returns
    -------
    The axes.

    Examples
    --------
    >>> import cytostate as cs
    >>> cells = cs.datasets.tumours()
    >>> cs.tl.titan(cells, 4)
    >>> cs.tl.response(cells, "titan", "group", positive="B", sample_key="tumour", cv=3)
    >>> ax = cs.pl.roc(cells)
    """
    container = Container(data, mod)
    entries = {name: read_derived(container, name, "response") for name in as_names(key)}
    panels = Panels(ax, size=(2.5, 2.5))
    panels.ax.plot([0, 1], [0, 1], "--", color=GREY, linewidth=0.8)
    lines = []
    for (name, entry), color in zip(entries.items(), get_palette(len(entries)), strict=True):
        row, curve = entry["table"].iloc[0], entry["roc"]
        (line,) = panels.ax.plot(curve["false_positive_rate"], curve["true_positive_rate"], color=color, linewidth=1.5)
        area = f"AUC {row['auc']:.2f} ({row['ci_low']:.2f} to {row['ci_high']:.2f})"
        label = [name] * (len(entries) > 1) + [area, f"{row['validation']}, n = {row['n_patients']:,}"]
        lines.append(("\n".join(label), line))
    panels.ax.set(xlim=(-0.02, 1.02), ylim=(-0.02, 1.02), aspect="equal")
    set_axis_labels(panels.ax, "False positive rate", "True positive rate")
    add_legend(panels.ax, lines)
    return panels.finish_plot(show)


@public_function
def effects(
    data: Data,
    key: str = "associate",
    features: Selection = None,
    *,
    max_fdr: float = 0.05,
    mod: str | None = None,
    ax: AxesLike = None,
    show: bool = False,
) -> PlotResult:
    """Draw a forest plot of the effects of :func:`~cytostate.tl.associate` or the hazard ratios of `tl.survival`.

    Bars are 95% intervals. Associations get a panel per column and level.

    Parameters
    ----------
    features
        The features to draw. By default all.
    max_fdr
        Dots are filled up to this false discovery rate.

    Returns
    -------
    The axes, or the figure if there are several panels.

    Examples
    --------
    >>> import cytostate as cs
    >>> cells = cs.datasets.tumours()
    >>> cs.tl.titan(cells, 4)
    >>> cs.tl.associate(cells, "titan", "group", sample_key="tumour")
    >>> ax = cs.pl.effects(cells)
    """
    entry = read_result(Container(data, mod), key, "associate", "survival", made_by="cs.tl.associate")
    hazards, table = entry["method"] == "survival", entry["table"]
    labels = _select_features(table, features)
    table = table[table["feature"].isin(labels)]
    contrasts = [
        "" if pd.isna(level) or level == "" else f": {level}" + ("" if pd.isna(reference) else f" vs {reference}")
        for level, reference in zip(table["level"], table["reference"], strict=True)
    ]
    feature = table["feature"].astype(str).map(labels)
    if hazards:
        table = table.assign(row=feature + contrasts, panel="", effect=table["hazard_ratio"])
    else:
        table = table.assign(row=feature, panel=table["column"].astype(str) + contrasts)
    names, headings = get_levels(table["row"]), get_levels(table["panel"])
    panels = Panels(ax, len(headings), (1.9, max(0.6, 1.1 * LINE_HEIGHT * len(names))), sharey=True)
    for panel, heading in zip(panels.axes, headings, strict=True):
        rows = filter_rows(table, panel=heading)
        y, tested = rows["row"].map(names.index).to_numpy(), np.isfinite(rows["effect"].to_numpy(dtype=float))
        rows = rows[tested]
        draw_intervals(panel, y[tested], rows["effect"], rows["ci_low"], rows["ci_high"], rows["fdr"] <= max_fdr)
        for row_index in y[~tested]:
            panel.text(
                0.98,
                row_index,
                "no estimate",
                transform=panel.get_yaxis_transform(),
                ha="right",
                va="center",
                size="x-small",
            )
        draw_reference_lines(panel, x=int(hazards))
        set_row_labels(panel, names)
        set_panel_title(panel, heading)
        if hazards:
            _format_ratio_axis(panel)
    if hazards:
        panels.set_outer_labels("Hazard ratio\n(for numbers, per s.d.)")
    else:
        kinds = sorted({"Difference" if contrast else "Slope" for contrast in contrasts})
        panels.set_outer_labels(" or ".join(kinds).capitalize())
    add_legend(
        panels.ax,
        [
            (f"FDR \N{LESS-THAN OR EQUAL TO} {max_fdr:g}", make_point_handle(FOREGROUND_COLOR)),
            (f"FDR > {max_fdr:g}", make_point_handle("white", mec=FOREGROUND_COLOR, mew=1, ms=5)),
        ],
    )
    return panels.finish_plot(show)


def _select_features(table: pd.DataFrame, selection: Selection) -> dict[str, str]:
    """Map the selected features to labels. A component's label omits the result key if its name is unique."""
    names = get_levels(table["feature"])
    unique = table.dropna(subset="component").drop_duplicates("feature").drop_duplicates("component", keep=False)
    short_names = dict(zip(unique["feature"], unique["component"], strict=True))
    labels = [short_names.get(name, name) for name in names]
    if selection is not None:
        selection = [short_names.get(item, item) for item in np.ravel(np.array(selection, dtype=object))]
    return {names[i]: labels[i] for i in resolve_selection(labels, selection, "the features")}


def _draw_risk_table(ax: Axes, ticks: Array, groups: list[str], curves: list[pd.DataFrame], colors: list[str]) -> None:
    """Draw the numbers at risk below the axes; the row labels also serve as the legend."""
    step = 11 * get_font_scale()

    def add_text(text: str, x: float, row: float, shift: float = 0, **style: Any) -> None:
        offset = (shift * get_font_scale(), -(3.3 + row) * step)
        layout: dict[str, Any] = {"xycoords": ("data", "axes fraction"), "textcoords": "offset points", "va": "top"}
        ax.annotate(text, (x, 0), offset, size="small", annotation_clip=False, **layout, **style)

    add_text("At risk", 0, 0, -16, ha="right", weight="bold")
    for row, (group, curve, color) in enumerate(zip(groups, curves, colors, strict=True), 1):
        add_text("\N{BLACK SQUARE}", 0, row, -16, ha="right", color=color)
        add_text(escape_and_wrap(group), 0, row, -27, ha="right")
        at_risk = np.append(curve["at_risk"], 0)[np.searchsorted(curve["time"], ticks)]
        for tick, count in zip(ticks, at_risk, strict=True):
            add_text(str(count), tick, row, ha="center")


def _format_ratio_axis(ax: Axes) -> None:
    ax.set_xscale("log")
    low, high = ax.get_xlim()
    is_narrow = high / low < 4
    ax.xaxis.set_major_locator(
        MaxNLocator(4) if is_narrow else LogLocator(subs=(1, 2, 5) if high / low < 60 else (1,), numticks=5)
    )
    ax.xaxis.set(major_formatter=StrMethodFormatter("{x:g}"), minor_locator=NullLocator())
