"""Adds the asv history to a built site, and the pinned npm packages that it and the maths need."""

import logging
import re
import shutil
import subprocess
import sys
from pathlib import Path
from tempfile import TemporaryDirectory

import history

log = logging.getLogger("mkdocs.vendor")

TOOLS = Path(__file__).parent
# What asv's page loads from CDNs, by file name, and the same file in an npm package.
ASV_FILES = {
    "jquery-3.3.1.min.js": "jquery/dist/jquery.min.js",
    "jquery.flot.min.js": "flot/jquery.flot.js",
    "jquery.flot.time.min.js": "flot/jquery.flot.time.js",
    "jquery.flot.selection.min.js": "flot/jquery.flot.selection.js",
    "jquery.flot.categories.min.js": "flot/jquery.flot.categories.js",
    "jquery.flot.orderBars.js": "flot-orderbars/js/jquery.flot.orderBars.js",
    "stupidtable.min.js": "stupid-table-plugin/stupidtable.min.js",
    "md5.min.js": "blueimp-md5/js/md5.min.js",
    "bootstrap.min.js": "bootstrap/dist/js/bootstrap.min.js",
    "bootstrap.min.css": "bootstrap/dist/css/bootstrap.min.css",
}
KATEX_FILES = ("dist/katex.min.js", "dist/katex.min.css", "LICENSE")


def add_scripts_and_history(site):
    with TemporaryDirectory() as scratch:
        for manifest in TOOLS.glob("package*.json"):
            shutil.copy(manifest, scratch)
        npm = ["npm", "ci", "--ignore-scripts", "--prefer-offline", "--no-audit", "--no-fund"]
        if not _ran(npm, scratch):
            return
        packages = Path(scratch, "node_modules")
        shutil.copytree(packages / "katex/dist/fonts", site / "assets/katex/fonts")
        for name in KATEX_FILES:
            shutil.copy(packages / "katex" / name, site / "assets/katex")

        asv = [sys.executable, "-m", "asv", "publish", "--no-pull", "--html-dir", site / "history"]
        if _ran([*asv, "--config", history.write_config(Path(scratch))], scratch):
            _serve_locally(site / "history", packages)
            history.introduce(site / "history/index.html")


def _serve_locally(folder, packages):
    def local(match):
        file = Path(ASV_FILES[match[2].rpartition("/")[2]])
        (folder / "vendor" / file.parent).mkdir(parents=True, exist_ok=True)
        shutil.copy(packages / file, folder / "vendor" / file)
        for licence in (packages / file.parts[0]).glob("LICENSE*"):
            shutil.copy(licence, folder / "vendor" / file.parts[0])
        return f'{match[1]}="vendor/{file.as_posix()}"'

    shutil.copytree(packages / "bootstrap/dist/fonts", folder / "vendor/bootstrap/dist/fonts")
    page = folder / "index.html"
    html = re.sub(r'(src|href)="(https://[^"]+)" integrity="[^"]+"', local, page.read_text("utf-8"))
    page.write_text(html, "utf-8")


def _ran(command, folder):
    """A failure is a warning, which stops a strict build."""
    program = shutil.which(command[0]) or command[0]
    done = subprocess.run([program, *command[1:]], cwd=folder, capture_output=True, text=True)
    if done.returncode:
        log.warning("%s failed:\n%s%s", " ".join(map(str, command)), done.stdout, done.stderr)
    return not done.returncode
