"""Reads an xlsx workbook, giving each cell as the sheet shows it."""

import re
import warnings
import zipfile
from collections.abc import Iterator
from decimal import ROUND_HALF_UP, Context, Decimal
from itertools import islice
from typing import IO, Any

import openpyxl
from openpyxl.utils import range_boundaries
from openpyxl.utils.escape import unescape

from tuning_sdk.datasets.faults import Faults
from tuning_sdk.datasets.layouts import Layouts, Record
from tuning_sdk.datasets.tables import MAX_LINES_ABOVE_HEADER, header_rank, rows_under
from tuning_sdk.datasets.values import CellError, is_missing
from tuning_sdk.errors import DatasetError

MAX_UNPACKED_BYTES = 1 << 30  # a workbook's strings are all held in memory
_NUMBER_FORMAT = re.compile(
    r"(?P<before>[$£€¥]?)(?P<grouped>#,##)?(?P<digits>0+)(\.(?P<decimals>0+))?(?P<after>%| ?[£€¥])?", re.ASCII
)


def read_workbook(stream: IO[bytes], layouts: Layouts, faults: Faults) -> Iterator[tuple[int, Record]]:
    """Yield the rows of the one visible sheet that has examples, each with its row number."""
    if sum(member.file_size for member in zipfile.ZipFile(stream).infolist()) > MAX_UNPACKED_BYTES:
        raise DatasetError(f"{faults.source_name} unpacks to over 1 GiB, the limit for a workbook. Save it as CSV.")
    with warnings.catch_warnings(action="ignore"):  # about styles and extensions, which are not read
        workbook = openpyxl.load_workbook(stream, read_only=True, data_only=True)
    headers = []
    for sheet in workbook.worksheets:
        sheet.reset_dimensions()  # some programs record too small a size
        filled = ((number, cells) for number, cells in _rows(sheet) if not all(map(is_missing, cells)))
        if sheet.sheet_state == "visible" and (top := list(islice(filled, MAX_LINES_ABOVE_HEADER + 2))):
            number, header = max(top, key=lambda row: header_rank(row[1], layouts))
            headers.append((sheet, number, header, layouts.fits(header) and number < top[-1][0]))
    if len(titles := [f'"{sheet.title}"' for sheet, _, _, has_examples in headers if has_examples]) > 1:
        raise DatasetError(
            f"{faults.source_name} has examples on {len(titles)} sheets: {', '.join(titles)}. "
            "Put those to use on one sheet, and hide or remove the others."
        )
    if headers:
        sheet, number, header, _ = max(headers, key=lambda found: (found[3], header_rank(found[2], layouts)))
        rows = _fill_merged(islice(_rows(sheet), number, None), _merged_ranges(sheet))
        yield from rows_under(number, header, rows, layouts, faults)


def _rows(sheet: Any) -> Iterator[tuple[int, list[Any]]]:
    return ((number, [_shown(cell) for cell in cells]) for number, cells in enumerate(sheet.iter_rows(), 1))


def _shown(cell: Any) -> Any:
    value = cell.value
    if isinstance(value, str):
        return CellError(value) if cell.data_type == "e" else unescape(value)
    if isinstance(value, bool):
        return str(value).upper()
    return _format_number(value, cell.number_format) if isinstance(value, int | float) else value


def _format_number(value: float, number_format: str) -> str:
    """Apply the formats that keep codes, prices and shares as they were typed: 0000, 0.00, #,##0 and 0%."""
    plain = f"{value:.15g}" if isinstance(value, float) else str(value)  # Excel keeps 15 digits
    if not (form := _NUMBER_FORMAT.fullmatch(re.sub(r'["\\]|_.', "", number_format.partition(";")[0]))):
        return plain
    number = Decimal(plain) * (100 if form["after"] == "%" else 1)
    places = len(form["decimals"] or "")
    rounded = abs(number).quantize(Decimal(1).scaleb(-places), context=Context(prec=400, rounding=ROUND_HALF_UP))
    whole, point, fraction = format(rounded, ",f" if form["grouped"] else "f").partition(".")
    sign = "-" if number < 0 else ""
    return f"{sign}{form['before']}{whole.zfill(len(form['digits']))}{point}{fraction}{form['after'] or ''}"


def _merged_ranges(sheet: Any) -> list[tuple[int, int, int, int]]:
    """openpyxl's streaming reader leaves merged cells out; they are listed after the last row."""
    references: set[bytes] = set()
    with sheet._get_source() as xml:
        text = b""
        while block := xml.read(1 << 20):
            text = text[-100:] + block
            references.update(re.findall(rb'mergeCell ref="([A-Z]+\d+:[A-Z]+\d+)"', text))
    return [range_boundaries(reference.decode()) for reference in references]


def _fill_merged(
    rows: Iterator[tuple[int, list[Any]]], ranges: list[tuple[int, int, int, int]]
) -> Iterator[tuple[int, list[Any]]]:
    """A cell that is merged down a column, such as a shared context, belongs to each of its rows."""
    starting: dict[int, list[tuple[int, int]]] = {}
    for column, first_row, _, last_row in ranges:
        starting.setdefault(first_row, []).append((column - 1, last_row))
    running: dict[int, tuple[int, Any]] = {}
    for number, cells in rows:
        if not all(map(is_missing, cells)):
            for column, (last_row, value) in running.items():
                if number <= last_row:
                    cells += [None] * (column + 1 - len(cells))
                    cells[column] = value
        for column, last_row in starting.get(number, ()):
            running[column] = last_row, cells[column] if column < len(cells) else None
        yield number, cells
