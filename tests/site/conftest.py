"""Builds the site once, and serves it as GitHub Pages serves a project's: under a sub-path.

The checks' names keep them out of a plain `pytest`, which needs no browser.
"""

import os
import re
import shutil
import subprocess
import sys
import threading
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import pytest

from .layout import ROOT, SITE_URL, SUB_PATH


class Pages(SimpleHTTPRequestHandler):
    def send_error(self, code, *_):
        ours = self.path.startswith(f"/{SUB_PATH}/")
        body = Path(self.directory, SUB_PATH, "404.html").read_bytes() if ours else b""
        self.send_response(code)
        self.send_header("Content-Type", "text/html; charset=utf-8")
        self.end_headers()
        self.wfile.write(body)

    def log_message(self, *_):
        pass


@pytest.fixture(scope="session")
def built(tmp_path_factory):
    folder = tmp_path_factory.mktemp("host") / SUB_PATH
    command = [sys.executable, "-m", "mkdocs", "build", "--site-dir", folder]
    subprocess.run(command, cwd=ROOT, env=os.environ | {"SITE_URL": SITE_URL}, check=True)
    return folder


@pytest.fixture(scope="session")
def site(built):
    with ThreadingHTTPServer(("127.0.0.1", 0), partial(Pages, directory=built.parent)) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield f"http://127.0.0.1:{server.server_port}/{SUB_PATH}/"
        server.shutdown()


@pytest.fixture(scope="session")
def browser():
    from playwright.sync_api import expect, sync_playwright

    expect.set_options(timeout=30_000)
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=shutil.which("chromium"))


@pytest.fixture
def page(browser, site):
    """A request outside the sub-path is blocked and fails the test, as a missing file does."""
    faults = []

    def block(route):
        faults.append(f"outside request to {route.request.url}")
        route.abort()

    def check(response):
        # asv also asks for a benchmark's graph on machines that never ran it.
        if response.status >= 400 and not re.search("/history/graphs/|/no-such/", response.url):
            faults.append(f"{response.status} {response.url}")

    with browser.new_context(base_url=site) as context:
        context.route(re.compile(f"^(?!{re.escape(site)})"), block)
        context.on("response", check)
        context.on("weberror", lambda error: faults.append(str(error.error)))
        yield context.new_page()
    assert not faults
