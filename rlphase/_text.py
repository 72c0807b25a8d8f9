"""Text for a terminal, a log or a spreadsheet, where a user's words must not be taken for commands."""

from collections.abc import Sequence

_STARTS_OF_FORMULAS = ("=", "+", "-", "@", "\t", "\r", "\n", "'")


def printable(text: str) -> str:
    """For a terminal or a log: control characters are spelled out."""
    return "".join(char if char.isprintable() else repr(char)[1:-1] for char in text)


def aligned(table: Sequence[Sequence[str]], *, gap: int) -> list[str]:
    """The lines of a table, with `gap` spaces between its columns."""
    widths = [max(map(len, column)) for column in zip(*table)]
    return [(" " * gap).join(map(str.ljust, row, widths)).rstrip() for row in table]


def as_cell(text: str) -> str:
    """For a spreadsheet: an apostrophe marks what would be read as a formula."""
    return f"'{text}" if text.lstrip(" ").startswith(_STARTS_OF_FORMULAS) else text


def from_cell(cell: str) -> str:
    return cell[1:] if cell.startswith("'") and as_cell(cell[1:]) == cell else cell
