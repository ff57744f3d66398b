"""Excel and OpenDocument workbooks, as rows of text."""

import re
import zipfile
from collections.abc import Iterator
from datetime import date, datetime, time
from pathlib import Path
from xml.etree import ElementTree

from python_calamine import CalamineSheet, CalamineWorkbook, CellError, SheetVisibleEnum

from cranioshape.io.files import get_suffix, wrap_read_errors
from cranioshape.io.tables import UNEVALUATED_FORMULA, WORKBOOK_SUFFIXES, Sheet
from cranioshape.runtime.reader_subprocess import call_in_subprocess
from cranioshape.schema.errors import InputError


def _format_value(value: object) -> str:
    match value:
        case CellError():
            return value.value
        case float() if value.is_integer():  # XLSX has no integer type
            return str(int(value))
        case date() if not isinstance(value, datetime):
            # The time of day distinguishes a date cell from a date that was typed as text.
            return str(datetime.combine(value, time()))
    return str(value)


def _read_rows(sheet: CalamineSheet, has_merged_ranges: bool) -> Sheet:
    """Return the rows from cell A1, with a vertically merged value repeated in each of its rows."""
    values = sheet.to_python(skip_empty_area=False, preserve_errors=True)
    rows = [list(map(_format_value, row)) for row in values]
    for (first_row, column), (last_row, _) in sheet.merged_cell_ranges if has_merged_ranges else ():
        for row in rows[first_row + 1 : last_row + 1]:
            row[column : column + 1] = rows[first_row][column : column + 1]
    return rows


def _find_unevaluated_formulas(path: Path) -> Iterator[tuple[str, str]]:
    """Yield the sheet name and the reference, such as "C2", of each formula without a result.

    calamine returns such a cell as empty, or as the 0 that XlsxWriter stores for every formula.
    """
    with zipfile.ZipFile(path) as archive:
        workbook = ElementTree.fromstring(archive.read("xl/workbook.xml"))
        relations = ElementTree.fromstring(archive.read("xl/_rels/workbook.xml.rels"))
        targets = {relation.get("Id"): relation.attrib["Target"] for relation in relations}
        needs_calculation = workbook.find("{*}calcPr[@fullCalcOnLoad='1']") is not None
        placeholders = ("", "0") if needs_calculation else ("",)
        for sheet in workbook.iterfind("{*}sheets/{*}sheet"):
            target = next(targets[v] for key, v in sheet.attrib.items() if key.endswith("}id"))
            content = archive.read(target[1:] if target.startswith("/") else f"xl/{target}")
            for cell in ElementTree.fromstring(content).iterfind(".//{*}c[@r][{*}f]"):
                # A formula whose result is "" has the type "str".
                if cell.get("t") != "str" and cell.findtext("{*}v", "") in placeholders:
                    yield sheet.attrib["name"], cell.attrib["r"]


def _set_cell(rows: Sheet, reference: str, text: str) -> None:
    letters = reference.rstrip("0123456789")
    row_index = int(reference.removeprefix(letters)) - 1
    column_index = sum((ord(c) - ord("@")) * 26**n for n, c in enumerate(reversed(letters))) - 1
    if row_index < len(rows):  # a later row has no value, and so names no scan
        row = rows[row_index]
        row += [""] * (column_index + 1 - len(row))
        row[column_index] = text


def _reject_merged_rows(ods_path: Path) -> None:
    """calamine reports no merged ranges for ODS, so all their rows but one would be empty."""
    with zipfile.ZipFile(ods_path) as archive:
        if re.search(rb'number-rows-spanned="(?!1")', archive.read("content.xml")):
            raise InputError("has cells that are merged across rows; save it as .xlsx")


def _read_visible_sheets(path: Path) -> list[Sheet]:
    is_ods = get_suffix(path) == ".ods"
    with (
        wrap_read_errors(path, "table", WORKBOOK_SUFFIXES),
        CalamineWorkbook.from_path(path) as workbook,
    ):
        sheets = {
            sheet.name: _read_rows(
                workbook.get_sheet_by_name(sheet.name, load_merged_cells=not is_ods), not is_ods
            )
            for sheet in workbook.sheets_metadata
            if sheet.visible == SheetVisibleEnum.Visible
        }
        if is_ods:
            _reject_merged_rows(path)
        elif get_suffix(path) in (".xlsx", ".xlsm"):
            for name, reference in _find_unevaluated_formulas(path):
                _set_cell(sheets.get(name, []), reference, UNEVALUATED_FORMULA)
    return list(sheets.values())


def read_workbook(path: Path) -> list[Sheet]:
    """Return the rows of each visible sheet."""
    # calamine aborts its process if it cannot allocate a sheet.
    return call_in_subprocess(_read_visible_sheets, path)
