"""A notebook as a page and as a download: as executed, or its source if only that exists."""

import re
from pathlib import Path
from typing import Any

import jupytext
import nbformat
import yaml
from nbformat.v4 import new_code_cell, new_markdown_cell

from icl_companion.rendering.store import ASSETS, Entry, Store, asset_url
from icl_companion.runner.folders import NOTEBOOK_NAME
from icl_companion.runner.sources import Sources

_COLAB_SET_UP = """\
# Set-up for Google Colab. Anywhere else this cell does nothing.
import importlib.util
import subprocess
import sys

if "google.colab" in sys.modules and not importlib.util.find_spec("icl_companion"):
    subprocess.run([sys.executable, "-m", "pip", "install", {requirement!r}], check=True)"""


def notebook_page(entry: Entry, source: str, docname: str, offer_download: bool) -> str:
    """The page as .ipynb text, with recorded figures in place of their one-theme PNG output."""
    notebook, cells = _load(entry, source), []
    for cell in notebook.cells:
        cells += [cell, *_recorded_by(cell, entry)] if cell.cell_type == "code" else [cell]
    if entry.results.checks:
        cells.append(new_markdown_cell("## The checks of this run\n\n```{checks}\n```"))
    notebook.cells = cells
    url = asset_url(docname, entry.stem, NOTEBOOK_NAME)
    offer = f'<a href="{url}" download="{entry.stem}.ipynb">Download this notebook</a>, or run'
    return _as_page(notebook, entry.stem, offer if offer_download else "Run")


def notebook_listing(stem: str, source: str) -> str:
    """The page with no outputs, for print."""
    return _as_page(jupytext.reads(source, fmt="py:percent"), stem, "Run")


def write_downloads(store: Store, sources: Sources, site: Path) -> None:
    """Put each .ipynb in the site, with a set-up cell if `_config.yml` names a repository."""
    config = yaml.safe_load((sources.root / "_config.yml").read_text(encoding="utf-8-sig"))
    repository = config.get("repository") or {}
    for stem, path in sources.notebooks.items():
        notebook = _load(store[stem], path.read_text(encoding="utf-8-sig"))
        if url := repository.get("url"):
            branch = f"@{repository['branch']}" if repository.get("branch") else ""
            cell = new_code_cell(_COLAB_SET_UP.format(requirement=f"git+{url}{branch}"))
            notebook.cells.insert(int(_has_title(notebook)), cell)
        (site / ASSETS / stem).mkdir(parents=True, exist_ok=True)
        notebook.nbformat_minor = 5
        nbformat.write(notebook, site / ASSETS / stem / NOTEBOOK_NAME)


def _load(entry: Entry, source: str) -> Any:
    executed = entry.folder / NOTEBOOK_NAME
    if executed.is_file():
        return nbformat.reads(executed.read_text(encoding="utf-8"), as_version=4)
    notebook = jupytext.reads(source, fmt="py:percent")
    notebook.metadata.pop("jupytext", None)
    return notebook


def _has_title(notebook: Any) -> bool:
    return any(
        cell.cell_type == "markdown" and cell.source.lstrip().startswith("# ")
        for cell in notebook.cells[:1]
    )


def _as_page(notebook: Any, stem: str, offer: str) -> str:
    if not _has_title(notebook):
        notebook.cells.insert(0, new_markdown_cell(f"# {stem}"))
    notebook.cells.insert(1, new_markdown_cell(f"{offer} it with `icl-companion run {stem}`."))
    notebook.metadata["language_info"] = {"name": "python", "pygments_lexer": "ipython3"}
    notebook.nbformat_minor = 5
    return str(nbformat.writes(notebook))


def _recorded_by(cell: Any, entry: Entry) -> list[Any]:
    named = re.findall(r"""\.figure\(\s*["'](\w+)["']""", cell.source)
    names = [name for name in named if name in entry.results.figures]
    cell.outputs = [output for output in cell.outputs if _figure_name(output) not in names]
    return [new_markdown_cell(f"```{{result-figure}} {name}\n```") for name in names]


def _figure_name(output: Any) -> str | None:
    name: str | None = output.get("metadata", {}).get("image/png", {}).get("recorded_figure")
    return name
