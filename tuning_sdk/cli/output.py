"""Tables for people and JSON for programs. Users' text is never read as markup or as terminal codes."""

import json
import re
import sys
import textwrap
from collections.abc import Iterable, Sequence
from itertools import compress
from typing import TYPE_CHECKING, Any

import click

if TYPE_CHECKING:
    from rich.console import Console
    from rich.table import Table

    from tuning_sdk.reports.sections import Report

json_option = click.option("--json", "as_json", is_flag=True, help="Print JSON, for programs.")

_CONTROL_CHARACTERS = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")
_PIPE_WIDTH = 200  # so that a row stays on one line for grep
_UNWRAPPED = 10_000


def printable(text: str) -> str:
    """Spell out control characters, which a terminal would obey."""
    return _CONTROL_CHARACTERS.sub(lambda match: f"\\x{ord(match[0]):02x}", text)


def console() -> "Console":
    from rich.console import Console

    return Console(markup=False, emoji=False, highlight=False, width=None if sys.stdout.isatty() else _PIPE_WIDTH)


def _table(
    columns: Sequence[str], rows: Iterable[Sequence[object]], *, title: str | None = None, right: Sequence[str] = ()
) -> "Table":
    """Return a plain table. The columns named in `right` are aligned right. Empty headings print no header."""
    from rich.table import Table
    from rich.text import Text

    result = Table(
        title=title and Text(printable(title), style="bold"),
        title_justify="left",
        min_width=len(title or ""),
        show_header=any(columns),
        header_style="dim",
        box=None,
        pad_edge=False,
    )
    for name in columns:
        result.add_column(Text(name), justify="right" if name in right else "left", overflow="fold")
    for row in rows:
        result.add_row(*(Text("" if cell is None else printable(str(cell))) for cell in row))
    return result


def print_json(value: Any) -> None:
    """Print plain values, or pydantic models among them."""
    from pydantic_core import to_jsonable_python

    click.echo(json.dumps(to_jsonable_python(value, inf_nan_mode="null"), indent=2))


def print_table(
    columns: Sequence[str],
    rows: Iterable[Sequence[object]],
    *,
    title: str | None = None,
    right: Sequence[str] = (),
    spare: Sequence[str] = (),
) -> None:
    """A pipe gets each row whole, on one line. A terminal too narrow for that goes without the `spare` columns."""
    out, rows = console(), list(rows)
    shown = _table(columns, rows, title=title, right=right)
    if not sys.stdout.isatty():
        out.width = _UNWRAPPED
    elif spare and out.measure(shown, options=out.options.update_width(_UNWRAPPED)).maximum > out.width:
        kept = [name not in spare for name in columns]
        names, cells = list(compress(columns, kept)), (list(compress(row, kept)) for row in rows)
        shown = _table(names, cells, title=title, right=right)
    with out.capture() as captured:
        out.print(shown)
    click.echo("\n".join(map(str.rstrip, captured.get().splitlines())))


def print_report(report: "Report") -> None:
    out = console()
    out.print(printable(report.title), style="bold")
    for section in report.sections:
        out.print(f"\n{section.title}", style="bold")
        if section.rows:
            print_table(section.columns or ("", ""), section.rows, right=section.numeric, spare=section.spare)
        for note in section.notes:
            for line in printable(note).splitlines():
                click.echo(textwrap.fill(line, out.width, subsequent_indent="  ", break_long_words=False))
