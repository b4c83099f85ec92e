"""Lets plain papermill read a source notebook: `papermill jupytext:notebooks/x.py out.ipynb`.

papermill imports this module while it is itself being imported, so it must not import papermill.
"""

from pathlib import Path

import jupytext


class JupytextHandler:
    def read(self, path: str) -> str:
        notebook = jupytext.read(Path(self.pretty_path(path)))
        return str(jupytext.writes(notebook, fmt="ipynb"))

    def pretty_path(self, path: str) -> str:
        return path.removeprefix("jupytext:")


handler = JupytextHandler()
