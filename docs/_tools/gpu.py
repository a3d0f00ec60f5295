"""The tables of what `python -m tests.cuda` measured, or a notice while it has not run."""

import json
import re
import textwrap

from language import DOCS, table
from results import hardware

MEASUREMENTS = DOCS / "measurements/gpu.json"
NOTICE = "The CUDA kernels are compiled and simulated, but they have not run on hardware."
# Without \b, as Chinese has no spaces. That also finds names such as `cupy.asarray`.
MENTION = re.compile("gpu|cuda|cupy", re.IGNORECASE)
OURS, PEERS = ("normkit-cupy", "normkit-torch"), ("torch", "torch-compile")
SIZES = {"model": "Model-sized", "huge": "Huge", "tiny": "Tiny"}


def with_notice(html, language):
    """A page's content, docstrings included, with the notice below its title if it needs one."""
    if MEASUREMENTS.exists() or not MENTION.search(re.sub("<[^>]*>", "", html)):
        return html
    notice = f'\n<div class="admonition warning"><p>{language(NOTICE)}</p></div>'
    title, end, rest = html.partition("</h1>")
    return title + end + notice + rest if end else notice + html


class Gpu:
    """False until there are measurements."""

    def __init__(self, language):
        self.say = language
        self.report = json.loads(MEASUREMENTS.read_text()) if MEASUREMENTS.exists() else None

    def __bool__(self):
        return self.report is not None

    @property
    def device(self):
        headings = [*OURS, *PEERS, self.say("of a copy"), *(f"&times; {peer}" for peer in PEERS)]
        return self._tabs(headings, self._device_cells)

    @property
    def host(self):
        return self._tabs([*OURS, *PEERS], lambda row: self._times(row["host"]))

    @property
    def setup(self):
        report, say = self.report, self.say
        sentence = say("{done} of {cases} cases. A copy moves {rate} TB/s.")
        facts = sentence.format(
            done=len({row["case"] for row in report["rows"]}),
            cases=report["cases"],
            rate=say.fixed(report["copy_bytes_per_second"] / 1e12, 2),
        )
        return f"{facts} {hardware(report, say)}"

    def _tabs(self, headings, cells):
        tabs = []
        for size, title in SIZES.items():
            rows = [
                [row["case"], self.say(row["pass"]), *cells(row)]
                for row in self.report["rows"]
                if row["size"] == size
            ]
            if rows:
                body = table([self.say("case"), self.say("pass"), *headings], rows, 2)
                tabs.append(f'=== "{self.say(title)}"\n\n{textwrap.indent(body, "    ")}')
        return "\n\n".join(tabs)

    def _times(self, seconds):
        return [
            self.say.number(seconds[name] * 1e6) if name in seconds else "&ndash;"
            for name in (*OURS, *PEERS)
        ]

    def _device_cells(self, row):
        seconds = row["device"]
        if not (own := seconds.get("normkit-torch")):
            return [*self._times(seconds), *["&ndash;"] * 3]
        share = row["least_bytes"] / own / self.report["copy_bytes_per_second"]
        speedups = (
            self.say.fixed(seconds[peer] / own, 2) if peer in seconds else "&ndash;"
            for peer in PEERS
        )
        return [*self._times(seconds), "L2" if row["in_l2"] else f"{share:.0%}", *speedups]
