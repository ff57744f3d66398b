import re
import zipfile
from datetime import date, datetime
from pathlib import Path

import openpyxl
import pytest
from openpyxl.chart import BarChart

from cranioshape.io.tables import UNEVALUATED_FORMULA, read_sheets
from cranioshape.schema.errors import InputError


def create_workbook(*rows):
    workbook = openpyxl.Workbook()
    for row in rows:
        workbook.active.append(row)
    return workbook


def save_and_read(workbook, directory):
    workbook.save(directory / "table.xlsx")
    return read_sheets(directory / "table.xlsx")


def test_each_cell_type_is_read_as_text(tmp_path):
    row = [None, 7, 1.5, "007", True, "#N/A", date(2020, 1, 2), datetime(2020, 1, 2, 3, 4)]
    expected = ["", "7", "1.5", "007", "True", "#N/A", "2020-01-02 00:00:00", "2020-01-02 03:04:00"]
    assert save_and_read(create_workbook(row), tmp_path) == [[expected]]


def test_formatted_empty_cell_adds_no_rows(tmp_path):
    workbook = create_workbook(["scan", "sex"], ["a", "F"])
    workbook.active["Z1048576"].font = openpyxl.styles.Font(bold=True)
    assert save_and_read(workbook, tmp_path) == [[["scan", "sex"], ["a", "F"]]]


def test_merged_value_is_repeated_and_may_extend_beyond_the_data(tmp_path):
    workbook = create_workbook(["a", "control"], ["b"])
    workbook.active.merge_cells("B1:B5")
    workbook.active.merge_cells("F1:F2")
    assert save_and_read(workbook, tmp_path) == [[["a", "control"], ["b", "control"]]]


def test_chart_sheet_is_ignored(tmp_path):
    workbook = create_workbook(["a", "F"])
    workbook.create_chartsheet().add_chart(BarChart())
    assert [sheet for sheet in save_and_read(workbook, tmp_path) if sheet] == [[["a", "F"]]]


@pytest.mark.parametrize(
    ("stored_value", "expected"),
    [("<v/>", UNEVALUATED_FORMULA), ("<v>0</v>", UNEVALUATED_FORMULA), ("<v>5</v>", "5")],
)
def test_formula_without_a_stored_result_is_marked(tmp_path, stored_value, expected):
    """openpyxl stores no result, and XlsxWriter stores 0."""
    workbook = create_workbook(["About", "this study"])
    workbook.create_sheet("Data").append(["a", "=150/30"])
    workbook.save(tmp_path / "source.xlsx")
    with (
        zipfile.ZipFile(tmp_path / "source.xlsx") as source,
        zipfile.ZipFile(tmp_path / "table.xlsm", "w") as target,
    ):
        for name in source.namelist():
            content = source.read(name).decode()
            target.writestr(name, re.sub("<v ?/>|<v></v>", stored_value, content))
    assert read_sheets(tmp_path / "table.xlsm") == [[["About", "this study"]], [["a", expected]]]


def test_xls_is_read_with_dates_and_merged_cells():
    assert read_sheets(Path(__file__).parents[1] / "data/tables/merged_cells.xls") == [
        [["scan", "group", "DOB"], ["7", "control", "2024-01-31 00:00:00"], ["Zoë", "control", ""]]
    ]


def write_ods(path, cell_attributes=""):
    with zipfile.ZipFile(path, "w") as archive:
        archive.writestr("mimetype", "application/vnd.oasis.opendocument.spreadsheet")
        archive.writestr("META-INF/manifest.xml", "<manifest:manifest/>")
        archive.writestr(
            "content.xml",
            '<office:document-content><table:table table:name="Data"><table:table-row>'
            f'<table:table-cell office:value-type="string" {cell_attributes}>'
            "<text:p>a</text:p></table:table-cell>"
            '<table:table-cell office:value-type="float" office:value="1.5"/>'
            "</table:table-row></table:table></office:document-content>",
        )
    return path


def test_ods_is_read_unless_it_has_merged_rows(tmp_path):
    assert read_sheets(write_ods(tmp_path / "table.ods")) == [[["a", "1.5"]]]
    with pytest.raises(InputError, match="merged across rows"):
        read_sheets(write_ods(tmp_path / "table.ods", 'table:number-rows-spanned="2"'))


def test_damaged_workbook_is_rejected(tmp_path):
    (tmp_path / "table.xlsx").write_text("scan,sex")
    with pytest.raises(InputError, match=r"cannot be read as \.xlsx"):
        read_sheets(tmp_path / "table.xlsx")
