"""Charts and tables of the timings in docs/measurements, as the comparison writes them."""

import json
import shlex
import textwrap
from statistics import geometric_mean

from language import DOCS, table
from pictures import COLORS, INK, MARKERS, Panels
from results import hardware, processor

MEASUREMENTS = DOCS / "measurements"
TITLES = {
    "common": "Common shapes",
    "no-trim": "Heap trimming off",
    "fresh": "Random shapes",
    "fused": "Fused, model shapes",
    "fused-fresh": "Fused, random shapes",
    "options": "Options",
    "interfaces": "Interfaces",
}


class Report:
    """One file, and how it was measured."""

    def __init__(self, name, language):
        self.name, self.say = name, language
        self.report = json.loads((MEASUREMENTS / f"{name}.json").read_text())
        self.rows = self.report["rows"]

    def ratio(self, value):
        return "&ndash;" if value is None else f"{self.say.fixed(value, 2)}&times;"

    @property
    def setup(self):
        module = self.report.get("module", "tests.benchmarks.compare")
        arguments = list(self.report["arguments"])
        if "--json" in arguments:
            arguments[arguments.index("--json") + 1] = f"docs/measurements/{self.name}.json"
        command = shlex.join(["python", "-m", module, *arguments])
        return f"```sh\n{command}\n```\n\n{hardware(self.report, self.say)}"

    @property
    def machine(self):
        return processor(self.report, self.say)

    @property
    def commit(self):
        return self.report.get("commit")


class Run(Report):
    """A row has a case, a pass, each contender's seconds and each interface's speedup."""

    def __init__(self, name, language):
        super().__init__(name, language)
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
    def table(self):
        """The first interface against its fastest rival, and the floor where there is room."""
        return _brief(self._tabs(["floor"]))

    @property
    def full_table(self):
        return self._tabs([name for name in self.contenders if name != self.interfaces[0]])

    def _tabs(self, others):
        """A tab for each pass. What matters most comes first, as a phone shows no more."""
        tabs, first = [], self.interfaces[0]
        for direction in self.passes:
            rows = [row for row in self.rows if row["pass"] == direction]
            names = [name for name in others if any(name in row["seconds"] for row in rows)]
            headings = [
                *(self.say("case"), self.say("speedup"), first, self.say("fastest peer")),
                *(self.say(name) if name == "floor" else name for name in names),
            ]
            cells = [
                [row["case"], *self.duel(row, first), *(self._other(row, name) for name in names)]
                for row in rows
            ]
            body = textwrap.indent(table(headings, cells), "    ")
            tabs.append(f'=== "{self.say(direction)}"\n\n{body}')
        return "\n\n".join(tabs)

    def duel(self, row, interface):
        """The cells of an interface's speedup, its time and its fastest rival's."""
        if interface not in row["speedup"]:
            return ["&ndash;", self._time(row, interface), "&ndash;"]
        seconds, speedup = row["seconds"], row["speedup"][interface]
        # Interfaces have different rivals, and a row names its winner only through the speedup.
        peers = (name for name in seconds if name != "floor" and name not in self.interfaces)
        rival = min(peers, key=lambda name: abs(seconds[name] / seconds[interface] - speedup))
        theirs = f"{self._time(row, rival)}<br><small>{rival}</small>"
        return [f"**{self.ratio(speedup)}**", self._time(row, interface), theirs]

    def _other(self, row, name):
        time, speedup = self._time(row, name), row["speedup"].get(name)
        return f"{time}<br><small>{self.ratio(speedup)}</small>" if speedup else time

    def _time(self, row, name):
        if name not in row["seconds"]:
            return "&ndash;"
        differs = name in row.get("differs", ())
        return self.say.number(row["seconds"][name] * 1e6) + "&dagger;" * differs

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
                count = self.say("{count} timings").format(count=len(found))
                details = ", ".join(filter(None, [interface, count, run.commit]))
                rows.append([f"{run.title}<br><small>{details}</small>", *figures])
        return _brief(table(list(map(self.say, ("run", "geometric mean", "worst", "best"))), rows))

    @property
    def losses(self):
        rows = [
            [
                f"{row['case']}<br><small>{self.say(row['pass'])}; {name}; {run.title}</small>",
                *run.duel(row, name),
            ]
            for run in self
            for name in run.interfaces
            for row in run.rows
            if row["speedup"].get(name, 1) < 1
        ]
        headings = [self.say("case"), self.say("speedup"), "normkit", self.say("fastest peer")]
        return _brief(table(headings, rows)) if rows else self.say("There is none in these runs.")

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
        passes = (self.say(each).replace("+", "+<wbr>") for each in usual.passes)
        return _brief(table([self.say("case"), *passes], rows))


def _brief(markdown):
    """Marks tables that fit a phone, and so need no frame to scroll in."""
    return f'<div class="brief" markdown>\n\n{markdown}\n\n</div>'


def _distinct(values):
    return list(dict.fromkeys(values))
