"""Users' text stays text: in a terminal, in Markdown and in a spreadsheet."""

import csv
import io
import re
import unicodedata
from collections.abc import Sequence
from dataclasses import dataclass, field

_CONTROLS = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff\ufffe\uffff]")
_COLOURS = re.compile(r"\x1b\[[0-9;]*m")

Cell = str | int | float | None


def printable(text: str) -> str:
    """Keeps newlines and tabs, and shows every other control character as an escape."""
    return _CONTROLS.sub(lambda found: ascii(found[0])[1:-1], _COLOURS.sub("", text).replace("\r\n", "\n"))


def one_line(text: str) -> str:
    return " ".join((text if text.isprintable() else printable(text)).split())


def markdown_text(text: str) -> str:
    return re.sub(r"[\\`*\[\]<>|&~$@!]|(?<![^\W_])_|_(?![^\W_])", r"\\\g<0>", one_line(text))


def spreadsheet_cell(cell: Cell) -> Cell:
    if not isinstance(cell, str):
        return cell
    text = one_line(cell)
    return f"'{text}" if text.startswith(("=", "+", "-", "@")) else text


def number(value: float | None) -> str:
    """Three significant digits, and never an exponent."""
    if value is None:
        return "-"
    decimals = 2 - int(f"{value:.2e}".partition("e")[2])
    return f"{value:.{max(0, decimals)}f}"


@dataclass
class Table:
    header: list[str]
    rows: list[list[str]] = field(default_factory=list)
    numeric: Sequence[str] = ()  # The columns that align to the right.

    def plain(self) -> str:
        """Never cut to the terminal's width: a clipped number is a wrong number."""
        lines = [[one_line(cell) for cell in row] for row in (self.header, *self.rows)]
        widths = [max(map(_width, column)) for column in zip(*lines, strict=True)]
        to_right = [name in self.numeric for name in self.header]

        def pad(cell: str, width: int, right: bool) -> str:
            padding = " " * (width - _width(cell))
            return padding + cell if right else cell + padding

        return "".join("  ".join(map(pad, line, widths, to_right)).rstrip() + "\n" for line in lines)

    def markdown(self) -> str:
        header, *rows = ([markdown_text(cell) for cell in row] for row in (self.header, *self.rows))
        rule = ["---:" if name in self.numeric else "---" for name in self.header]
        return "".join(f"| {' | '.join(line)} |\n" for line in (header, rule, *rows))

    def csv(self) -> str:
        return csv_text([self.header, *self.rows])


def csv_text(rows: Sequence[Sequence[Cell]]) -> str:
    text = io.StringIO()
    csv.writer(text, lineterminator="\n").writerows(map(spreadsheet_cell, row) for row in rows)
    return text.getvalue()


def _width(text: str) -> int:
    if text.isascii():
        return len(text)
    return sum(0 if unicodedata.combining(c) else 2 if unicodedata.east_asian_width(c) in "WF" else 1 for c in text)
