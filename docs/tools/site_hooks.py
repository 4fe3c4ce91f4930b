"""Fits the repository's pages, which are written to be read in place too, to the MkDocs site."""

import re
from pathlib import Path

from mkdocs.structure.files import File

ROOT = Path(__file__).parents[2]
OUTSIDE = {"README.md": "index.md", "CONTRIBUTING.md": "contributing.md"}


def on_files(files, config):
    for source, page in OUTSIDE.items():
        text = (ROOT / source).read_text(encoding="utf-8").replace("](docs/", "](")
        for name, target in OUTSIDE.items():
            text = text.replace(f"]({name}", f"]({target}")
        files.append(File.generated(config, page, content=text))
    return files


def on_page_content(html, **context):
    """Drops the Sphinx roles in docstrings, and keeps the names that they mark."""
    return re.sub(r":(?:attr|class|data|func|meth|mod):<code>~?", "<code>", html)
