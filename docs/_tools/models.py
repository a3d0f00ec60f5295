"""The whole-model benchmark's figures. Run this file to draw the README's chart again."""

from statistics import geometric_mean

from language import DOCS, Language, table
from pictures import COLORS, INK, MARKERS, Panels
from speed import Report

HEADINGS = {
    "backend": "back end",
    "inductor": "Inductor",
    "recompute": "recompute",
    "then-inductor": "then Inductor",
    "convert": "convert",
}
SMALLER = "ResNet-50", "EfficientNet-B0", "MobileNetV3", "UNet"


class Models(Report):
    def __init__(self, language):
        super().__init__("models", language)

    def speedups(self, contender, rows=None):
        return [row["seconds"]["eager"] / row["seconds"][contender] for row in rows or self.rows]

    def shares(self, contender, rows=None):
        return [row["bytes"][contender] / row["bytes"]["eager"] for row in rows or self.rows]

    def mean(self, contender):
        """Over the networks with batch norm."""
        rows = [row for row in self.rows if row["batch_norm"]]
        return self.ratio(geometric_mean(self.speedups(contender, rows)))

    @property
    def kept(self):
        rows = [row for row in self.rows if row["case"] in SMALLER]
        return self.say.fixed(geometric_mean(self.shares("recompute", rows)), 2)

    @property
    def first_step(self):
        return self.say.fixed(max(row["first_step"]["backend"] for row in self.rows), 1)

    @property
    def speed_table(self):
        return self._table(self.speedups, self.ratio, "seconds", 1e3, "ms")

    @property
    def memory_table(self):
        return self._table(self.shares, lambda share: self.say.fixed(share, 2), "bytes", 1e-6, "MB")

    def _table(self, figures, show, key, scale, unit):
        columns = [map(show, figures(contender)) for contender in HEADINGS]
        names = [
            f"{row['case']}<br><small>{self.say.number(row[key]['eager'] * scale)} {unit}</small>"
            for row in self.rows
        ]
        headings = [self.say("model"), *map(self.say, HEADINGS.values())]
        return table(headings, zip(names, *columns, strict=True))

    @property
    def chart(self):
        panels, cases = Panels(self.say), [row["case"] for row in self.rows]
        sides = {
            "speed of a training step, over eager": (self.speedups, ("backend", "inductor")),
            "memory kept for backward, over eager": (self.shares, ("recompute", "inductor")),
        }
        for label, (figures, contenders) in sides.items():
            with panels.add(4.4, 1.1 + 0.24 * len(cases), self.say(label)) as plot:
                for contender, color, marker in zip(contenders, COLORS, MARKERS, strict=False):
                    name = "normkit, " * (contender != "inductor") + self.say(HEADINGS[contender])
                    style = {"color": color, "marker": marker, "linestyle": "none"}
                    plot.plot(figures(contender), range(len(cases)), label=name, **style)
                plot.axvline(1, color=INK, linewidth=0.8)
                plot.set_yticks(range(len(cases)), cases)
                plot.set(ylim=(len(cases) - 0.5, -0.5))
                plot.figure.supxlabel(self.say(label), x=1, ha="right", fontsize=9)
                plot.grid(color=INK, alpha=0.15)
                plot.spines[["top", "right"]].set_visible(False)
                plot.figure.legend(loc="outside upper right", ncols=2, frameon=False)
        return panels


if __name__ == "__main__":
    for name, svg in zip(("speed", "memory"), Models(Language("en")).chart.svgs, strict=True):
        # An image cannot take the page's text colour, and this grey suits both themes.
        (DOCS / f"assets/models-{name}.svg").write_text(
            svg.replace("currentColor", "#808890") + "\n"
        )
