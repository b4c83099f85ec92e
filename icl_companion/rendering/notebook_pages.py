"""A notebook's page: the executed notebook, or its source if only published results exist."""

import re
from typing import Any

import jupytext
import nbformat
from nbformat.v4 import new_markdown_cell

from icl_companion.rendering.markup import asset_url
from icl_companion.rendering.store import Entry
from icl_companion.runner.folders import NOTEBOOK_NAME


def notebook_page(entry: Entry, source: str, docname: str) -> str:
    """The page as .ipynb text, with recorded figures in place of their one-theme PNG output."""
    executed = entry.folder / NOTEBOOK_NAME
    if executed.is_file():
        notebook = nbformat.reads(executed.read_text(encoding="utf-8"), as_version=4)
        url = asset_url(docname, entry.stem, NOTEBOOK_NAME)
        offer = f'<a href="{url}" download="{entry.stem}.ipynb">Download this notebook</a>, or run'
    else:
        notebook = jupytext.reads(source, fmt="py:percent")
        offer = "Run"
    notebook.metadata["language_info"] = {"name": "python", "pygments_lexer": "ipython3"}

    cells = []
    for cell in notebook.cells:
        cells += [cell, *_recorded_by(cell, entry)] if cell.cell_type == "code" else [cell]
    if not cells or not cells[0].source.lstrip().startswith("# "):
        cells.insert(0, new_markdown_cell(f"# {entry.stem}"))
    cells.insert(1, new_markdown_cell(f"{offer} it with `icl-companion run {entry.stem}`."))
    if entry.results.checks:
        cells.append(new_markdown_cell("## The checks of this run\n\n```{checks}\n```"))
    notebook.cells, notebook.nbformat_minor = cells, 5
    return str(nbformat.writes(notebook))


def _recorded_by(cell: Any, entry: Entry) -> list[Any]:
    named = re.findall(r"""\.figure\(\s*["'](\w+)["']""", cell.source)
    names = [name for name in named if name in entry.results.figures]
    cell.outputs = [output for output in cell.outputs if _figure_name(output) not in names]
    return [new_markdown_cell(f"```{{result-figure}} {name}\n```") for name in names]


def _figure_name(output: Any) -> str | None:
    name: str | None = output.get("metadata", {}).get("image/png", {}).get("recorded_figure")
    return name
