"""Draws an experiment's results. The site calls this too, with its labels translated."""

import numpy as np
from matplotlib.ticker import NullLocator

# Okabe and Ito's colours, which stand out on white and on near black.
COLORS = ("#D55E00", "#3A9AD9", "#009E73", "#CC79A7", "#E69F00")
MARKERS = "osD^v"


def draw(axes, chart, translate=str):
    """One line for each series, through the median of its seeds, and a band over their range."""
    x = chart["x"]
    for (name, seeds), color, marker in zip(chart["series"].items(), COLORS, MARKERS, strict=False):
        values = np.array(seeds, float)  # a run that diverged holds None
        style = {"color": color, "marker": marker, "markersize": 4, "markevery": len(x) // 13 + 1}
        axes.plot(x, np.median(values, axis=0), label=translate(name), **style)
        axes.fill_between(x, values.min(axis=0), values.max(axis=0), color=color, alpha=0.2, lw=0)
        for place in np.compress(np.isnan(values).any(axis=0), x):
            _mark_divergence(axes, place, color, translate("diverged"))
    axes.set(**chart["axes"])
    axes.set(xlabel=translate(axes.get_xlabel()), ylabel=translate(axes.get_ylabel()))
    if axes.get_xscale() == "log":
        axes.set_xticks(x, [f"{value:g}" for value in x])
        axes.xaxis.set_minor_locator(NullLocator())
    if axes.get_yscale() == "log":
        axes.yaxis.set_major_formatter("{x:g}")
        axes.tick_params(axis="y", which="minor", labelleft=False)
    axes.spines[["top", "right"]].set_visible(False)
    spacing = {"handlelength": 1.2, "handletextpad": 0.5, "columnspacing": 1}
    axes.legend(loc="lower right", bbox_to_anchor=(1.04, 1), ncols=2, frameon=False, **spacing)


def _mark_divergence(axes, x, color, label):
    """At the top edge, as there is no value to draw it at."""
    edge = axes.get_xaxis_transform()
    axes.plot(x, 0.97, "X", color=color, markersize=7, transform=edge)
    beside = {"xytext": (-6, 0), "textcoords": "offset points", "ha": "right", "va": "center"}
    axes.annotate(label, (x, 0.97), xycoords=edge, color=color, **beside)
