"""The asv results: their trend as a chart, their commits as a table, and asv's own pages."""

import html
import json
import re
import shutil
import subprocess
from statistics import geometric_mean
from urllib.parse import quote, urlencode

from language import DOCS, table
from pictures import COLORS, MARKERS, Panels

ROOT = DOCS.parent
CONFIG = json.loads((ROOT / "asv.conf.json").read_text())
RESULTS = ROOT / CONFIG["results_dir"]
FUNCTIONS = "history.Functions.time_call"
OVER_PEER = "history.Ratios.track_time_over_fastest_peer"
# asv takes a title from the method, which most of these benchmarks inherit.
TITLES = {
    FUNCTIONS: "Layer, RMS, batch and group norm",
    OVER_PEER: "Time over the fastest peer's",
    "history.Ratios.track_time_over_floor": "Time over a copy's",
    "history.AddNorm.time_call": "Residual add and layer norm",
    "history.Fused.time_call": "With an activation, a skip or AdaLN",
    "history.Inference.time_call": "Batch norm with given statistics",
    "history.Masks.time_call": "Layer and batch norm with a mask",
    "history.Moments.time_moments": "Moments",
    "history.Layers.time_call": "Layer objects on NumPy arrays",
    "history.PyTorch.time_call": "Layer norm on PyTorch tensors",
    "history.VariableLengths.time_calls": "10,000 shapes in PyTorch",
    "history.Models.time_step": "A training step in PyTorch",
    "history.Jax.time_call": "Layer norm on JAX arrays",
    "history.Memory.peakmem_forward_and_backward": "Peak memory",
    "history.Start.timeraw_cold": "First call, compiling",
    "history.Start.timeraw_warm": "First call, from the cache",
    "cuda.Cuda.time_call": "All norms on a GPU",
}
NORMS = {"layer": "layer norm", "rms": "RMS norm", "batch": "batch norm", "group": "group norm"}
INTRODUCTION = """<div id="introduction" style="max-width: 62em; margin: 1em">
<p>Each graph follows one benchmark from commit to commit, and lower is better. Go straight to
{norms}, or back to <a href="../performance/">Performance</a>.</p>
<p>The commits were timed on whichever machine was at hand: {machines}. Their processors differ,
even where they report the same name, so compare only the points of one machine. A tile averages
all machines and cases; open it to tell them apart. Click a point to see its commit.</p>
</div>"""
# asv leaves room for one line of menu, which would wrap and cover the page in a narrow window.
# A graph needs room beside its controls, so there it scrolls.
NARROW_WINDOWS = """<style>
#nav { overflow: auto hidden }
#nav > ul { display: flex; margin: 0; white-space: nowrap; width: max-content }
#nav > ul > li > a { padding-block: 15px }
#nav .navbar-text { margin: 15px }
#graph-display, #summarylist-display { min-width: 980px; position: absolute; top: 0 }
</style></head>"""


class Results:
    """Each commit's results on each machine, oldest first."""

    def __init__(self):
        self.index = json.loads((RESULTS / "benchmarks.json").read_text())
        files = (file for file in RESULTS.glob("*/*.json") if file.name != "machine.json")
        runs = [json.loads(file.read_text()) for file in sorted(files)]
        self.runs = sorted(runs, key=lambda run: run["date"])
        self.commits = list(dict.fromkeys(run["commit_hash"] for run in self.runs))
        self.machines = {run["params"]["machine"]: run["params"] for run in self.runs}

    def values(self, run, benchmark):
        """Of the cases that ran. Like asv, this ignores another version of the benchmark."""
        found = dict(zip(run["result_columns"], run["results"].get(benchmark, ()), strict=False))
        if found.get("version") != self.index[benchmark]["version"]:
            return []
        return [value for value in found["result"] or () if value and value > 0]  # NaN is a skip

    def trend(self, machine, benchmark):
        """The geometric mean at each commit that has as many cases as any."""
        runs = (run for run in self.runs if run["params"]["machine"] == machine)
        found = {run["commit_hash"]: self.values(run, benchmark) for run in runs}
        cases = max(1, *map(len, found.values()))
        return {key: geometric_mean(each) for key, each in found.items() if len(each) == cases}


class History:
    """What the pages show."""

    def __init__(self, language, url):
        self.say, self.url = language, url

    @property
    def chart(self):
        results, panels = Results(), Panels(self.say)
        for benchmark, label, shown in (
            (FUNCTIONS, "mean time of a call (µs)", lambda seconds: seconds * 1e6),
            (OVER_PEER, "speedup over the fastest peer", lambda ratio: 1 / ratio),
        ):
            with panels.add(3.45, 3.3, self.say(label)) as plot:
                for machine, color, marker in zip(results.machines, COLORS, MARKERS, strict=False):
                    trend = results.trend(machine, benchmark)
                    x, y = list(map(results.commits.index, trend)), list(map(shown, trend.values()))
                    plot.plot(x, y, color=color, marker=marker, markersize=4, label=machine)
                names = [commit[: CONFIG["hash_length"]] for commit in results.commits]
                plot.set_xticks(range(len(names)), names, rotation=90)
                plot.set(xlabel=self.say("commit"), ylabel=self.say(label))
                plot.set_ylim(0, 1.05 * plot.get_ylim()[1])
                plot.spines[["top", "right"]].set_visible(False)
                plot.legend(loc="lower left", frameon=False)
        return panels

    @property
    def commits(self):
        """A click on a point of asv's graphs leads to a row of this table."""
        results, rows = Results(), []
        for commit in reversed(results.commits):
            short = commit[: CONFIG["hash_length"]]
            show = ["git", "show", "--no-patch", "--format=%cs %s", commit]
            date, _, subject = subprocess.check_output(show, cwd=ROOT, text=True).partition(" ")
            runs = (run for run in results.runs if run["commit_hash"] == commit)
            machines = ", ".join(run["params"]["machine"] for run in runs)
            change = f'<span lang="en">{html.escape(subject.strip())}</span>'
            rows.append(
                [f"`{short}`{{#commit-{short}}}", f"{change}<br><small>{date}; {machines}</small>"]
            )
        return table([self.say("commit"), self.say("change")], rows, text_columns=2)


def write_config(folder):
    """An asv configuration for a copy of the results, with titles and without empty benchmarks."""
    results, copy = Results(), shutil.copytree(RESULTS, folder / "results")
    index = {"version": results.index["version"]}
    for name in dict.fromkeys([*TITLES, *results.index]):  # the order of the tiles
        known = name in results.index and name != "version"
        if known and any(results.values(run, name) for run in results.runs):
            index[name] = results.index[name] | {"pretty_name": TITLES.get(name)}
    (copy / "benchmarks.json").write_text(json.dumps(index))
    path = folder / "asv.conf.json"
    places = {"repo": ROOT, "results_dir": copy, "benchmark_dir": ROOT / CONFIG["benchmark_dir"]}
    path.write_text(json.dumps(CONFIG | places, default=str))
    return path


def introduce(page):
    """Puts a guide to the graphs above asv's tiles."""
    results, links = Results(), []
    for norm, name in NORMS.items():
        cases = [case for case in results.index[FUNCTIONS]["params"][0] if f"'{norm} " in case]
        query = urlencode({"p-case": cases, "y-axis-scale": "log"}, doseq=True, quote_via=quote)
        links.append(f'<a href="#{FUNCTIONS}?{html.escape(query)}">{name}</a>')
    machines = (
        f"<code>{name}</code> ({facts['cpu']}, {facts['num_cpu']} cores)"
        for name, facts in results.machines.items()
    )
    text = INTRODUCTION.format(norms=", ".join(links), machines=", ".join(machines))
    grid = re.compile('<div id="summarygrid-display"[^>]*>')
    styled = page.read_text("utf-8").replace("</head>", NARROW_WINDOWS, 1)
    page.write_text(grid.sub(lambda tag: tag[0] + text, styled), "utf-8")
