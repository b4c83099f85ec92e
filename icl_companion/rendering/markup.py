"""The roles and directives through which prose quotes a result.

A name is `NAME` for the page's own notebook (the one with the same stem), or `STEM.NAME`.
"""

import csv
import html
import math
import posixpath
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any, ClassVar, TypeVar

from docutils import nodes
from docutils.parsers.rst import directives
from sphinx import addnodes
from sphinx.directives.code import LiteralInclude
from sphinx.environment import BuildEnvironment
from sphinx.util.docutils import SphinxDirective, SphinxRole

from icl_companion import results, spreadsheet
from icl_companion.errors import CompanionError
from icl_companion.rendering.numbers import typeset
from icl_companion.rendering.session import session
from icl_companion.rendering.store import ASSETS, Entry
from icl_companion.runner.fingerprint import locate
from icl_companion.runner.sources import PACKAGE, suggestion

T = TypeVar("T")
_SIGNS = {"<=": "≤", ">=": "≥", "==": "="}


def _resolve(env: BuildEnvironment, reference: str) -> tuple[Entry, str]:
    stem, _, name = reference.strip().rpartition(".")
    return session(env).use(stem or posixpath.basename(env.docname), env.docname), name


def _lookup(entries: Mapping[str, T], name: str, kind: str, stem: str) -> T:
    if name not in entries:
        raise CompanionError(f"{stem} recorded no {kind} {name!r}. {suggestion(name, entries)}")
    return entries[name]


def asset_url(docname: str, stem: str, file: str) -> str:
    return f"{'../' * docname.count('/')}{ASSETS}/{stem}/{file}"


class NumberRole(SphinxRole):
    """`value`, `interval`, `samples` and `param`. A format may follow a colon: `share:.0%`."""

    def run(self) -> tuple[list[nodes.Node], list[nodes.system_message]]:
        reference, _, spec = self.text.partition(":")
        try:
            return [nodes.inline("", "", *self._quote(reference, spec), classes=["measured"])], []
        except (CompanionError, ValueError) as error:
            session(self.env).complain(str(error), self.get_location())
            return [nodes.literal(text=self.text)], []

    def _quote(self, reference: str, spec: str) -> list[nodes.Node]:
        entry, name = _resolve(self.env, reference)
        if self.name == "param":
            return typeset(_lookup(entry.results.parameters, name, "parameter", entry.stem), spec)
        value = _lookup(entry.results.values, name, "value", entry.stem)
        if isinstance(value.value, float) and math.isnan(value.value):
            raise CompanionError(f"the value {name!r} is not a number")
        if self.name == "value":
            return typeset(value.value, spec)
        if self.name == "samples" and value.samples is not None:
            return typeset(value.samples)
        if self.name == "interval" and value.interval:
            low, high = (typeset(end, spec) for end in value.interval)
            opening, between, closing = map(nodes.Text, (" (95% interval ", " to ", ")"))
            return [*typeset(value.value, spec), opening, *low, between, *high, closing]
        raise CompanionError(f"the value {name!r} has no {self.name}")


class ResultDirective(SphinxDirective):
    """Turns a missing result into a complaint at this line."""

    def run(self) -> list[nodes.Node]:
        try:
            return self.build()
        except (CompanionError, OSError) as error:
            session(self.env).complain(str(error), self.get_location())
            return []

    def build(self) -> list[nodes.Node]:
        raise NotImplementedError

    def caption(self) -> list[nodes.Node]:
        return self.parse_inline("\n".join(self.content), lineno=self.lineno)[0]

    def own_entry(self) -> Entry:
        return _resolve(self.env, f"{''.join(self.arguments)}.")[0]


class ResultFigure(ResultDirective):
    """A recorded figure in both themes, with its caption and links to its files."""

    required_arguments = 1
    has_content = True
    option_spec: ClassVar[dict[str, Any]] = {"name": directives.unchanged}

    def build(self) -> list[nodes.Node]:
        entry, name = _resolve(self.env, self.arguments[0])
        recorded = _lookup(entry.results.figures, name, "figure", entry.stem)
        files = [results.figure_path(entry.folder, name, suffix) for suffix in ("svg", "pdf")]
        files.append(results.table_path(entry.folder, recorded.table))
        if missing := [file.name for file in (files[0], files[-1]) if not file.is_file()]:
            raise CompanionError(f"{entry.stem} has lost {missing[0]}")

        def url(file: str) -> str:
            return asset_url(self.env.docname, entry.stem, file)

        images = "".join(
            f'<img class="only-{theme}" src="{url(file)}" alt="{html.escape(recorded.alt)}">'
            for theme, file in (("light", f"{name}.svg"), ("dark", f"{name}.dark.svg"))
        )
        # Without the div, the theme hides whatever follows the other theme's image.
        picture = nodes.raw("", f"<div>{images}</div>", format="html")
        figure = nodes.figure("", picture, classes=["result-figure"])
        if self.content:
            figure += nodes.caption("", "", *self.caption())
            self.add_name(figure)
        links = nodes.paragraph("", "", _notebook_link(entry.stem), classes=["result-links"])
        for file in filter(Path.is_file, files):
            links += nodes.Text(" · ")
            links += nodes.reference(text=file.suffix[1:].upper(), refuri=url(file.name))
        figure += nodes.legend("", links)
        return [figure]


class ResultTable(ResultDirective):
    """A recorded table, with its caption."""

    required_arguments = 1
    has_content = True

    def build(self) -> list[nodes.Node]:
        entry, name = _resolve(self.env, self.arguments[0])
        tables = {path.stem: path for path in entry.folder.glob("tables/*.csv")}
        with _lookup(tables, name, "table", entry.stem).open(encoding="utf-8", newline="") as file:
            header, *rows = csv.reader(file)
        table = _table(header, [[_cell(text) for text in row] for row in rows])
        if self.content:
            table.insert(0, nodes.title("", "", *self.caption()))
        return [table]


class Checks(ResultDirective):
    """Every check of a notebook: what was measured and what was required."""

    optional_arguments = 1

    def build(self) -> list[nodes.Node]:
        entry = self.own_entry()
        if not entry.results.checks:
            raise CompanionError(f"{entry.stem} recorded no checks")
        rows: list[list[list[nodes.Node]]] = [
            [
                [nodes.Text(check.name)],
                typeset(check.measured),
                [
                    nodes.Text(f"{_SIGNS.get(check.relation, check.relation)}\N{NO-BREAK SPACE}"),
                    *typeset(check.threshold),
                ],
                [nodes.Text("passed" if check.passed else "failed")],
            ]
            for check in entry.results.checks
        ]
        return [_table(["Check", "Measured", "Required", "Result"], rows, "checks")]


class Implementation(LiteralInclude):
    """The source of a function or class of the package: `theory.dual.DualProblem.loss`."""

    def run(self) -> list[nodes.Node]:
        parts = [PACKAGE.name, *self.arguments[0].split(".")]
        for length in range(len(parts) - 1, 1, -1):
            if found := locate(".".join(parts[:length])):
                root, path = found
                self.arguments[0] = f"/{path}"  # Sphinx joins what follows "/" to its own folder
                if path.anchor == "/":
                    self.arguments[0] = f"/{posixpath.relpath(path, self.env.srcdir)}"
                self.options |= {"pyobject": ".".join(parts[length:]), "language": "python"}
                self.options |= {"dedent": None} if len(parts) - length > 1 else {}
                origin = nodes.paragraph(text=path.relative_to(root).as_posix(), classes=["origin"])
                return [nodes.container("", origin, *super().run(), classes=["implementation"])]
        session(self.env).complain(f"no module holds {self.arguments[0]}", self.get_location())
        return []


def _notebook_link(stem: str) -> nodes.Node:
    return addnodes.pending_xref(
        "",
        nodes.inline(text=f"notebook {stem}"),
        refdomain="std",
        reftype="doc",
        reftarget=f"/notebooks/{stem}",
        refexplicit=True,
    )


def _cell(text: str) -> list[nodes.Node]:
    for kind in (int, float):
        with suppress(ValueError):
            if repr(number := kind(text)) == text:  # so "007" and "1e3" stay text
                return typeset(number)
    return typeset({"True": True, "False": False}.get(text, spreadsheet.restore(text)))


def _table(
    header: Sequence[str], rows: Iterable[Sequence[list[nodes.Node]]], *classes: str
) -> nodes.table:
    def row(cells: Iterable[Sequence[nodes.Node]]) -> nodes.row:
        return nodes.row("", *(nodes.entry("", nodes.paragraph("", "", *cell)) for cell in cells))

    group = nodes.tgroup("", *(nodes.colspec(colwidth=1) for _ in header), cols=len(header))
    group += nodes.thead("", row([nodes.Text(spreadsheet.restore(name))] for name in header))
    group += nodes.tbody("", *map(row, rows))
    return nodes.table("", group, classes=["result-table", "colwidths-auto", *classes])
