"""One 404 page for three languages, as a static host serves the same file for any wrong address."""

import json
import re

PAGE = """<!doctype html>
<meta charset="utf-8">
<script>
  {{
    const pages = {pages};
    const folder = location.pathname.slice({root}.length).split("/")[0] + "/";
    document.write(pages[folder] ?? pages[""]);
  }}
</script>
<noscript>{english}</noscript>
"""


def translate(html, language, root, folder):
    """Material's page. Its links to other languages would lead to the page that was built last."""

    def home(link):
        return f'href="{root}{"" if link[1] == "en" else link[1] + "/"}" hreflang="{link[1]}"'

    html = re.sub(r'href="[^"]*" hreflang="(\w+)"', home, html)
    return html.replace("<h1>404 - Not found</h1>", _message(language, root + folder))


def combine(pages, english, root):
    """`pages` are by their language's folder. Without scripts, the message is in English."""
    in_script = json.dumps(pages).replace("<", r"\u003c")
    return PAGE.format(pages=in_script, root=json.dumps(root), english=_message(english, root))


def _message(language, home):
    text = language("There is no page at this address. Try the search, or the start page:")
    link = f'<a href="{home}">{language("Getting started")}</a>'
    return f"<h1>{language('Page not found')}</h1>\n<p>{text} {link}</p>"
