"""Matplotlib figures as inline SVG, whose text and lines take the colour of the theme."""

import html
import io
import itertools
import re
import runpy
import warnings
from contextlib import contextmanager

import matplotlib
from language import DOCS
from matplotlib.figure import Figure

CHARTS = runpy.run_path(DOCS / "experiments/charts.py")
COLORS, MARKERS = CHARTS["COLORS"], CHARTS["MARKERS"]
INK = "#010203"  # stands for currentColor
STYLE = {
    "font.size": 9,
    "svg.fonttype": "none",
    "svg.hashsalt": "normkit",
    **dict.fromkeys(
        ("text.color", "axes.edgecolor", "axes.labelcolor", "xtick.color", "ytick.color"), INK
    ),
}


class Panels:
    """A row of figures. `str` gives its HTML."""

    def __init__(self, language):
        self.language, self.svgs = language, []

    @contextmanager
    def add(self, width, height, description):
        with matplotlib.rc_context(STYLE), warnings.catch_warnings():
            warnings.filterwarnings("ignore", "Glyph .* missing")  # the browser draws the text
            figure, file = Figure(figsize=(width, height), layout="constrained"), io.StringIO()
            yield figure.add_subplot()
            figure.savefig(file, format="svg", transparent=True)
        svg = file.getvalue().replace(INK, "currentColor")
        # Matplotlib's style sheet would apply to the whole page.
        svg = re.sub(r"<(metadata|style).*?</\1>", "", svg[svg.index("<svg") :], flags=re.DOTALL)
        svg = re.sub(r'<g id="[^"]*"', "<g", svg)
        if self.language.code == "de":
            svg = re.sub(r">(\d+)\.(\d+)</text>", r">\1,\2</text>", svg)
        label = f'<svg role="img" aria-label="{html.escape(description)}"'
        self.svgs.append(" ".join(svg.replace("<svg", label, 1).split()))

    def __str__(self):
        return f'<div class="panels" data-search-exclude>{"".join(self.svgs)}</div>'


def axes(language):
    """For each norm, a batch as a block, with the elements behind one statistic coloured."""
    channels, positions, examples = 6, 4, 3
    last, top = channels - 1, positions - 1
    norms = {
        "layer and RMS norm": lambda c, t, n: n == 0 and t == top,
        "batch norm": lambda c, t, n: c == last,
        "group norm": lambda c, t, n: n == 0 and c >= channels // 2,
        "instance norm": lambda c, t, n: n == 0 and c == last,
    }
    panels = Panels(language)
    for name, covers in norms.items():
        with panels.add(1.62, 1.5, language(name)) as plot:
            for c, t, n in itertools.product(range(channels), range(positions), range(examples)):
                faces = {
                    ((0, 0, 0), (1, 0, 0), (1, 1, 0), (0, 1, 0)): n == 0,
                    ((0, 1, 0), (1, 1, 0), (1, 1, 1), (0, 1, 1)): t == top,
                    ((1, 0, 0), (1, 1, 0), (1, 1, 1), (1, 0, 1)): c == last,
                }
                for face in (corners for corners, visible in faces.items() if visible):
                    x = [c + right + 0.6 * (n + back) for right, _, back in face]
                    y = [t + up + 0.6 * (n + back) for _, up, back in face]
                    color = COLORS[1] if covers(c, t, n) else "none"
                    plot.fill(x, y, facecolor=color, edgecolor=INK, linewidth=0.5)
            centred = {"ha": "center", "va": "center", "fontsize": 8}
            plot.text(channels / 2, -0.7, language("channels"), **centred)
            plot.text(-0.7, positions / 2, language("positions"), rotation=90, **centred)
            plot.text(channels + 1.5, 0.3, language("examples"), rotation=45, **centred)
            plot.set(aspect="equal", xlim=(-1.3, 9.2), ylim=(-1.4, 6))
            plot.set_title(language(name), fontsize=8.5)
            plot.set_axis_off()
    return panels
