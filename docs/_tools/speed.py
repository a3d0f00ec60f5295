"""Charts and tables of the timings in docs/measurements, as the comparison writes them."""

import json
import shlex
import textwrap
from statistics import geometric_mean

from language import DOCS, table
from pictures import COLORS, INK, MARKERS, Panels
from results import hardware

MEASUREMENTS = DOCS / "measurements"
TITLES = {
    "common": "Common shapes",
    "no-trim": "Heap trimming off",
    "fresh": "Random shapes",
    "fused": "Fused, model shapes",
    "fused-fresh": "Fused, random shapes",
    "options": "Options",
    "interfaces": "Interfaces",
    "models": "Whole models",
}


class Run:
    """One file. A row has a case, a pass, each contender's seconds and each interface's speedup."""

    def __init__(self, name, language):
        self.name, self.say = name, language
        self.report = json.loads((MEASUREMENTS / f"{name}.json").read_text())
        self.rows = self.report["rows"]
        self.title = language(TITLES[name])
        self.passes = _distinct(row["pass"] for row in self.rows)
        self.contenders = _distinct(name for row in self.rows for name in row["seconds"])
        self.interfaces = _distinct(name for row in self.rows for name in row["speedup"])

    def speedups(self, interface=None, direction=None):
        """By case and pass. The default interface is the first."""
        interface = interface or self.interfaces[0]
        return {
            (row["case"], row["pass"]): row["speedup"][interface]
            for row in self.rows
            if interface in row["speedup"] and direction in (None, row["pass"])
        }

    def ratio(self, value):
        return "&ndash;" if value is None else f"{self.say.fixed(value, 2)}&times;"

    @property
    def mean(self):
        return self.ratio(geometric_mean(self.speedups().values()))

    @property
    def worst(self):
        return self.ratio(min(self.speedups().values()))

    @property
    def over_pytorch(self):
        """The mean and worst speedup over its faster mode, forward plus backward."""
        rivals = "torch", "torch-compile"
        times = [row["seconds"] for row in self.rows if row["pass"] == "forward+backward"]
        found = [min(each[name] for name in rivals) / each["normkit"] for each in times]
        return {"mean": self.ratio(geometric_mean(found)), "worst": self.ratio(min(found))}

    @property
    def over_floor(self):
        times = [row["seconds"] for row in self.rows]
        return self.ratio(geometric_mean(each["normkit"] / each["floor"] for each in times))

    @property
    def setup(self):
        module = self.report.get("module", "tests.benchmarks.compare")
        arguments = list(self.report["arguments"])
        if "--json" in arguments:
            arguments[arguments.index("--json") + 1] = f"docs/measurements/{self.name}.json"
        command = shlex.join(["python", "-m", module, *arguments])
        return f"```sh\n{command}\n```\n\n{hardware(self.report, self.say)}"

    @property
    def table(self):
        """A tab for each pass."""
        tabs = []
        for direction in self.passes:
            rows = [row for row in self.rows if row["pass"] == direction]
            names = [n for n in self.contenders if any(n in row["seconds"] for row in rows)]
            several = len(self.interfaces) > 1
            headings = [
                self.say("case"),
                *(self.say("speedup") + f" {name}" * several for name in self.interfaces),
                *(self.say(name) if name == "floor" else name for name in names),
            ]
            cells = [self._cells(row, names) for row in rows]
            body = textwrap.indent(table(headings, cells), "    ")
            tabs.append(f'=== "{self.say(direction)}"\n\n{body}')
        return "\n\n".join(tabs)

    def _cells(self, row, names):
        seconds = row["seconds"]
        cells = [row["case"], *(self.ratio(row["speedup"].get(n)) for n in self.interfaces)]
        fastest = min(time for name, time in seconds.items() if name != "floor")
        for name in names:
            cell = self.say.number(seconds[name] * 1e6) if name in seconds else "&ndash;"
            cell = f"**{cell}**" if seconds.get(name) == fastest else cell
            cells.append(cell + "&dagger;" * (name in row.get("differs", ())))
        return cells

    @property
    def chart(self):
        cases, panels = _distinct(row["case"] for row in self.rows), Panels(self.say)
        label = self.say("speedup over the fastest peer")
        with panels.add(5.2, 1 + 0.27 * len(cases), label) as plot:
            for direction, color, marker in zip(self.passes, COLORS, MARKERS, strict=False):
                found = self.speedups(direction=direction)
                places = [cases.index(case) for case, _ in found]
                style = {"color": color, "marker": marker, "linestyle": "none"}
                plot.plot(list(found.values()), places, label=self.say(direction), **style)
            plot.axvline(1, color=INK, linewidth=0.8)
            plot.set_xscale("log", base=2)
            plot.xaxis.set_major_formatter("{x:g}")
            plot.set_yticks(range(len(cases)), cases)
            plot.set(xlabel=label, ylim=(len(cases) - 0.5, -0.5))
            plot.grid(color=INK, alpha=0.15)
            plot.spines[["top", "right"]].set_visible(False)
            plot.figure.legend(loc="outside upper right", ncols=2, frameon=False)
        return panels


class Runs:
    """All the files that are there."""

    def __init__(self, language):
        self.say = language

    def __contains__(self, name):
        return (MEASUREMENTS / f"{name}.json").exists()

    def __iter__(self):
        return (Run(name, self.say) for name in TITLES if name in self)

    @property
    def summary(self):
        rows = []
        for run in self:
            for interface in run.interfaces:
                found = list(run.speedups(interface).values())
                figures = map(run.ratio, (geometric_mean(found), min(found), max(found)))
                rows.append([run.title, interface, str(len(found)), *figures])
        headings = "run", "interface", "timings", "geometric mean", "worst", "best"
        return table(list(map(self.say, headings)), rows, text_columns=2)

    @property
    def losses(self):
        rows = [
            [run.title, interface, case, self.say(direction), run.ratio(speedup)]
            for run in self
            for interface in run.interfaces
            for (case, direction), speedup in run.speedups(interface).items()
            if speedup < 1
        ]
        headings = list(map(self.say, ("run", "interface", "case", "pass", "speedup")))
        return table(headings, rows, 4) if rows else self.say("There is none in these runs.")

    @property
    def trimming(self):
        """Each case's speedup as it is, and then with the heap's trimming off."""
        usual, untrimmed = Run("common", self.say), Run("no-trim", self.say)
        both = usual.speedups(), untrimmed.speedups()
        rows = [
            [case]
            + [" → ".join(usual.ratio(run.get((case, p))) for run in both) for p in usual.passes]
            for case in _distinct(row["case"] for row in untrimmed.rows)
        ]
        return table([self.say("case"), *map(self.say, usual.passes)], rows)


def _distinct(values):
    return list(dict.fromkeys(values))
