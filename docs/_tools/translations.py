"""Lists missing and stale translations, after stamping the given files as up to date.

    python docs/_tools/translations.py [docs/de/index.md docs/zh/docstrings.toml ...]

A translated page names the digest of its English source in its front matter, and a translated
docstring in its entry of docstrings.toml.
"""

import hashlib
import re
import sys
from pathlib import Path

import griffe
import tomlkit

DOCS = Path(__file__).resolve().parents[1]
LANGUAGES = ("de", "zh")
STAMP = re.compile(r'\A---\nsource: "(\w*)"\n')
# What a translation must have in common with its source, in any order.
SHARED = {
    "headings": r"(?m)^#+ ",
    "paragraphs": r"(?<!---)\n\n(?=\S)",
    "list items": r"(?m)^- ",
    "table rows": r"(?m)^\|",
    "code blocks": r"(?m)^```\w*",
    "examples": r"--8<-- .*",
    "macros": r"\{\{ .*? \}\}|\{% .*? %\}",
    "links": r"\]\(([^)#]+)",
    "API entries": r"(?m)^::: .*",
}


def digest(text):
    """Rewrapping a paragraph does not change it."""
    return hashlib.sha256(" ".join(text.split()).encode()).hexdigest()[:8]


def public_docstrings(package):
    """By their public names. `package` is Griffe's view of normkit."""
    found = {}

    def visit(name, member):
        if member.docstring:
            found[name] = member.docstring
        if member.is_class or member.is_module:
            for key, inner in member.members.items():
                if not inner.is_alias and (key == "__call__" or not key.startswith("_")):
                    visit(f"{name}.{key}", inner)
        for key, inherited in member.inherited_members.items():
            # A private base class has no entry of its own to show its methods.
            if not key.startswith("_") and inherited.final_target.parent.name.startswith("_"):
                visit(f"{name}.{key}", inherited.final_target)

    for module in (package, package["torch"]):
        for name in map(str, module.exports):
            member = module[name]
            visit(f"{module.path}.{name}", member.final_target if member.is_alias else member)
    return found


class Translate(griffe.Extension):
    def __init__(self, language):
        self.entries = _entries(DOCS / language / "docstrings.toml")

    def on_package(self, *, pkg, **_):
        for name, docstring in public_docstrings(pkg).items():
            docstring.value = str(self.entries.get(name, {}).get("text", docstring.value)).strip()


def faults():
    english = _english_docstrings()
    for language in LANGUAGES:
        for page in sorted(_pages("en") | _pages(language)):
            for fault in _page_faults(DOCS / "en" / page, DOCS / language / page):
                yield f"docs/{language}/{page} {fault}"
        entries = _entries(DOCS / language / "docstrings.toml")
        for name in sorted(english.keys() | entries.keys()):
            if fault := _staleness(english.get(name), entries.get(name, {}).get("source")):
                yield f"docs/{language}/docstrings.toml: {name} {fault}"


def stamp(path):
    text = path.read_text("utf-8")
    if path.suffix == ".toml":
        entries, english = tomlkit.parse(text), _english_docstrings()
        for name in entries.keys() & english.keys():
            entries[name]["source"] = digest(english[name])
        text = tomlkit.dumps(entries)
    else:
        source = DOCS.joinpath("en", *path.resolve().relative_to(DOCS).parts[1:])
        text = STAMP.sub("---\n", text) if text.startswith("---\n") else f"---\n---\n\n{text}"
        current = digest(source.read_text("utf-8"))
        text = text.replace("---\n", f'---\nsource: "{current}"\n', 1)
    path.write_text(text, "utf-8")


def _page_faults(source, translation):
    english, text = (p.read_text("utf-8") if p.exists() else None for p in (source, translation))
    stamped = None if text is None else "".join(STAMP.findall(text))
    if fault := _staleness(english, stamped):
        yield fault
        return
    for kind, pattern in SHARED.items():
        if sorted(re.findall(pattern, english)) != sorted(re.findall(pattern, text)):
            yield f"has other {kind} than its source"


def _staleness(english, stamped):
    if english is None:
        return "has no English source"
    if stamped is None:
        return "is missing"
    if stamped != digest(english):
        return "is stale: update it, then pass its file to docs/_tools/translations.py"
    return None


def _pages(language):
    return {page.relative_to(DOCS / language) for page in (DOCS / language).rglob("*.md")}


def _entries(path):
    return tomlkit.parse(path.read_text("utf-8"))


def _english_docstrings():
    package = griffe.load("normkit", search_paths=[DOCS.parent / "src"], allow_inspection=False)
    return {name: docstring.value for name, docstring in public_docstrings(package).items()}


if __name__ == "__main__":
    for argument in sys.argv[1:]:
        stamp(Path(argument))
    sys.exit("\n".join(faults()) or 0)
