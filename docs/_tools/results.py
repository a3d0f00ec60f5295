"""The experiments' results and the accuracy table, from their JSON files."""

import json
import math
from statistics import median

from language import DOCS, table
from pictures import CHARTS, Panels


def versions(packages):
    return ", ".join(f"{name} {version}" for name, version in sorted(packages.items()))


class Experiment:
    def __init__(self, name, language):
        self.name, self.language = name, language
        self.report = json.loads((DOCS / f"experiments/results/{name}.json").read_text())

    def charts(self, *names):
        panels = Panels(self.language)
        for chart in (self.report["charts"][name] for name in names):
            with panels.add(3.45, 3.1, self.language(chart["axes"]["ylabel"])) as plot:
                CHARTS["draw"](plot, chart, self.language)
        return panels

    def table(self, corner, places):
        """The median of the seeds, with their range."""
        columns, say = self.report["columns"], self.language

        def cell(seeds):
            if None in seeds:
                return f"{say('diverged')} ({seeds.count(None)}/{len(seeds)})"
            middle, low, high = (say.fixed(pick(seeds), places) for pick in (median, min, max))
            return f"{middle}<br><small>{low}&ndash;{high}</small>"

        headings = [
            say(heading) if heading.isalpha() else say.number(float(heading), 1)
            for heading in columns
        ]
        rows = [
            [say(name), *(cell(column[name]) for column in columns.values())]
            for name in next(iter(columns.values()))
        ]
        return table([say(corner), *headings], rows)

    @property
    def setup(self):
        sentence = self.language("It took {seconds} s on one core, with {versions}.")
        seconds, packages = self.report["cpu_seconds"], self.report["versions"]
        facts = sentence.format(seconds=seconds, versions=versions(packages))
        install = 'pip install ".[docs,torch]"'
        return f"```sh\n{install}\npython docs/experiments/{self.name}.py\n```\n\n{facts}"


class Accuracy:
    def __init__(self, language):
        self.language = language

    @property
    def report(self):
        return json.loads((DOCS / "measurements/accuracy.json").read_text())

    def table(self, result):
        rows, say = self.report["rows"], self.language
        names = list(dict.fromkeys(name for row in rows for name in row[result]))
        cells = [
            [
                f"{say(row['kind'])}<br><small>{row['case']}</small>",
                *(self._cell(row[result].get(name)) for name in names),
            ]
            for row in rows
        ]
        return table([say("input"), *(say(n) if "," in n else n for n in names)], cells)

    def _cell(self, error):
        if error is None:
            return "&ndash;"
        if error <= 1:
            return self.language.fixed(error, 2)
        if error < 1e5:
            return f"**{self.language.number(error, 2)}**"
        return "**∞**" if math.isinf(error) else f"**{error:.0e}**".replace("e+0", "e")

    @property
    def setup(self):
        return hardware(self.report, self.language)


def processor(report, language):
    return language("{cpu}, {cores} cores").format(**report)


def hardware(report, language):
    # Between releases, normkit's version says nothing about the code.
    others = {name: number for name, number in report["versions"].items() if name != "normkit"}
    software = f"Python {report['python']}, {versions(others)}"
    machine = "; ".join(filter(None, [report.get("gpu"), processor(report, language), software]))
    if commit := report.get("commit"):
        sentence = language("Measured at commit {commit} on {machine}.")
        return sentence.format(commit=f"`{commit}`", machine=machine)
    return language("Measured on {machine}.").format(machine=machine)
