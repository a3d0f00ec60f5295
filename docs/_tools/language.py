"""Labels, numbers and tables in the language that is being built."""

import logging
import math
import tomllib
from pathlib import Path

from babel.numbers import format_decimal

log = logging.getLogger("mkdocs.language")

DOCS = Path(__file__).parents[1]


class Language:
    def __init__(self, code):
        self.code, self.path = code, DOCS / code / "labels.toml"
        self.labels = None if code == "en" else tomllib.loads(self.path.read_text("utf-8"))

    def __call__(self, label):
        if self.labels is None:
            return label
        if label not in self.labels:
            log.warning("%s lacks %r", self.path.relative_to(DOCS.parent), label)
        return self.labels.get(label, label)

    def fixed(self, value, places):
        return format_decimal(value, f"#,##0.{'0' * places}".rstrip("."), self.code)

    def number(self, value, digits=3):
        """With at least this many significant digits."""
        magnitude = math.floor(math.log10(abs(value))) if value else digits
        return self.fixed(value, max(0, digits - 1 - magnitude))


def table(headings, rows, text_columns=1):
    """In Markdown. The columns after the text hold numbers."""
    rule = [":--"] * text_columns + ["--:"] * (len(headings) - text_columns)
    return "\n".join(f"| {' | '.join(row)} |" for row in (headings, rule, *rows))
