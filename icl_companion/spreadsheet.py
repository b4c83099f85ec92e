"""Keeps text from turning into a formula when a CSV file is opened in a spreadsheet."""

import re
from typing import Any

_STARTS_FORMULA = re.compile(r"'*\s*[=+\-@\t\r]")


def protect(cell: Any) -> Any:
    """Put an apostrophe before text that a spreadsheet would evaluate."""
    return f"'{cell}" if isinstance(cell, str) and _STARTS_FORMULA.match(cell) else cell


def restore(cell: str) -> str:
    """Undo `protect`."""
    return cell[1:] if cell.startswith("'") and _STARTS_FORMULA.match(cell[1:]) else cell
