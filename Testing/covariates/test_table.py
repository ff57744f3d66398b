from datetime import date

import openpyxl
import pytest

from cranioshape.covariates.schema import get_group_labels, parse_covariates
from cranioshape.jobs.covariates import read_covariates
from cranioshape.schema.errors import InputError
from cranioshape.schema.notes import NoteCode

NAMES = ["007", "Zoë_pre", "=x"]
CLEAN_TABLE = """scan,child,age_months,sex,group,side
007,a,1.5,M,Control,
Zoë_pre,b,6,F,Patient,R
=x,B,12,F,patient,
"""


def read_table(tmp_path, content, names=NAMES):
    path = tmp_path / "table.csv"
    path.write_bytes(content if isinstance(content, bytes) else content.encode())
    return read_covariates(path, names)


def summarize_covariates(table):
    covariates = parse_covariates(NAMES, table).values()
    groups = get_group_labels(table, None)
    return [
        (f.subject_id, round(f.age_days), f.sex, f.side, groups[n].lower())
        for n, f in zip(NAMES, covariates, strict=True)
    ]


EXPECTED = [
    ("a", 46, "male", "", "control"),
    ("b", 183, "female", "right", "patient"),
    ("b", 365, "female", "right", "patient"),
]


@pytest.mark.parametrize(
    "content",
    [
        CLEAN_TABLE,
        CLEAN_TABLE.replace(",", ";")
        .replace("1.5", "1,5")
        .replace("\n", "\r\n")
        .encode("utf-8-sig"),
        CLEAN_TABLE.replace("F,patient", "F,patient.").replace("Zoë_pre", "Zoë_pre\u200b"),
        CLEAN_TABLE.replace(",", "\t").encode("utf-16"),
        "Cohort 2027,,,,,\nExported:,today,,,,\n\n"
        + CLEAN_TABLE.replace("\n007", "\n,,,,,\n7")
        + "\n\n",
        CLEAN_TABLE.replace(
            "scan,child,age_months,sex,group,side",
            "File,Patient no,Age (months),Gender (M/F),GROUP,Affected side (L/R)",
        )
        .replace("Zoë_pre", "scans/zoë_pre.PLY")
        .replace("=x", "'=x")
        .replace(",M,", ", boy ,"),
    ],
)
def test_parsing_is_invariant_to_encoding_delimiter_and_spelling(tmp_path, content):
    table, notes = read_table(tmp_path, content)
    assert (summarize_covariates(table), notes) == (EXPECTED, [])
    assert len(set(get_group_labels(table, "group").values())) == 2


def test_workbook_with_cover_sheet_and_merged_cells_is_parsed(tmp_path):
    book = openpyxl.Workbook()
    book.active.append(["About", "this study"])
    sheet = book.create_sheet()
    for line in CLEAN_TABLE.replace("007", "7").replace("=x", "'=x").splitlines():
        sheet.append(
            [float(c) if c == "1.5" else int(c) if c.isdigit() else c for c in line.split(",")]
        )
    sheet.merge_cells("E3:E4")
    book.save(tmp_path / "table.xlsx")
    assert summarize_covariates(read_covariates(tmp_path / "table.xlsx", NAMES)[0]) == EXPECTED


def test_unmatched_scans_and_rows_are_noted(tmp_path):
    table, notes = read_table(tmp_path, CLEAN_TABLE, ["007", "new"])
    assert list(table) == ["007"]
    assert [note.message for note in notes] == [
        "Scans with no row of covariates: new.",
        "Rows of covariates with no scan: Zoë_pre, =x.",
    ]


def test_numbered_scans_are_joined_by_their_names_not_by_a_column_of_numbers(tmp_path):
    table, _ = read_table(tmp_path, "age_months,subject\n1,2\n2,3\n3,9\n", ["1", "2", "3"])
    assert table == {"2": {"age_months": "1"}, "3": {"age_months": "2"}}


@pytest.mark.parametrize(
    ("old", "new", "cause"),
    [
        ("age_months", "age", "'age' has no unit"),
        (",M,", ",1,", "subject '007': '1' under 'sex' is unclear"),
        ("1.5", "soon", "'soon' under 'age_months' is not a number"),
        (
            "age_months,sex,group,side\n007,a,1.5",
            "age_days,sex,group,side\n007,a,1.234",
            "ambiguous",
        ),
        ("=x,B", "007,B", "different rows for '007'"),
        ("1.5,M,Control,", "1,5,M,Control,L", "more cells than the header"),
        ("patient,\n", "patient,L\n", "the visits of 'b' differ in side"),
        ("sex,group,side\n007,a,1.5,M", "age_years,group,side\n007,a,1.5,2", "ages that disagree"),
        ("side", "Sex", "two columns named"),
    ],
)
def test_ambiguous_table_is_rejected_with_its_cause(tmp_path, old, new, cause):
    with pytest.raises(InputError, match=cause):
        read_table(tmp_path, CLEAN_TABLE.replace(old, new))


def test_age_column_and_data_row_are_not_taken_as_names_or_header(tmp_path):
    table, _ = read_table(tmp_path, "ID,Age at scan (months),group\n1,2,a\n2,1,b\n", ["1", "2"])
    assert get_group_labels(table, None) == {"1": "a", "2": "b"}
    text = "filename,child,stage\nscan_00.ply,child_0,pre\nscan_01.ply,child_1,pre\n"
    assert read_table(tmp_path, text, ["scan_01"])[0] == {
        "scan_01": {"child": "child_1", "stage": "pre"}
    }


DATES = [(date(2024, 3, 2), date(2024, 4, 17)), (date(2023, 1, 5), date(2023, 7, 7))]


def create_date_table(format_date, header="scan;Date of birth;ScanDate"):
    rows = [
        f"{name};{format_date(a)};{format_date(b)}"
        for name, (a, b) in zip(NAMES, DATES, strict=False)
    ]
    return "\n".join([header, *rows, "=x;;"])


@pytest.mark.parametrize(
    "pattern",
    [
        "%Y-%m-%d",
        "%Y/%m/%d 00:00:00",
        "%Y%m%d",
        "%d/%m/%Y",
        "%m/%d/%y",
        "%d.%m.%y",
        "%y.%m.%d",
        "%d-%b-%y",
        "%B %d, %Y",
        "",
    ],
)
def test_ages_are_derived_from_any_date_format(tmp_path, pattern):
    def format_date(day):
        return day.strftime(pattern) or (day - date(1899, 12, 30)).days  # a spreadsheet's number

    table, _ = read_table(tmp_path, create_date_table(format_date))
    assert [table[name]["age_days"] for name in NAMES] == ["46", "183", ""]


@pytest.mark.parametrize(
    ("born", "scanned", "cause"),
    [
        ("02/03/2024", "05/04/2024", "'02/03/2024' could have its day or its month first"),
        ("13/03/2024", "04/17/2024", "differ in order"),
        ("24-03-02", "24-04-01", "year first or last"),
        ("23/11/05", "24/02/10", "year first or last"),
        ("24.03.02", "24.04.11", "year first or last"),
        ("010223", "050823", "year first or last"),
        ("2023-03-01 00:00:00", "25/08/2023", "swapped day and month"),
        ("March 2024", "2024-04-17", "'March 2024' is not a whole date"),
        ("2024-05-02", "2024-04-17", "before birth"),
    ],
)
def test_ambiguous_date_gives_no_age_and_a_private_note(tmp_path, born, scanned, cause):
    table, (note,) = read_table(tmp_path, f"scan;DOB;date\n007;{born};{scanned}\n", ["007"])
    assert "age_days" not in table["007"]
    assert cause in note.message
    assert cause not in note.redact().message


def test_given_age_takes_precedence_and_other_dates_are_ignored(tmp_path):
    table, _ = read_table(tmp_path, "scan,dob,scan date,age_months\n007,01/02/2024,03/04/2024,2\n")
    assert "age_days" not in table["007"]
    table, _ = read_table(tmp_path, "scan,dob,Date (surgery)\n007,01/02/2024,03/04/2024\n")
    assert "age_days" not in table["007"]


def test_missing_ages_are_derived_from_dates(tmp_path):
    text = "scan,dob,date,age_months\n007,2024-01-01,2024-01-11,\n=x,2024-01-01,2024-03-01,3\n"
    covariates = parse_covariates(["007", "=x"], read_table(tmp_path, text)[0])
    assert [round(each.age_days) for each in covariates.values()] == [10, 91]


def create_shuffled_table(header, name_format="{}"):
    """The first column counts the rows, and the second names the scans 001 to 004."""
    rows = [f"{row},{name_format.format(n)},group{n}" for row, n in enumerate((3, 4, 1, 2), 1)]
    return "\n".join(
        [f"{header},group", *rows, "5,,", *(f"{n},NA,x" for n in (6, 7, 8)), "Mean,,x"]
    )


@pytest.mark.parametrize(
    ("header", "name_format"),
    [('"",case', "{}"), ("ID,STL", "{:03}.stl"), ("ID,Specimen", "{:03}"), ("id,scan", "{}")],
)
def test_row_numbers_are_not_taken_for_the_names_of_numbered_scans(tmp_path, header, name_format):
    names = [f"{n:03}" for n in range(1, 6)]
    table, _ = read_table(tmp_path, create_shuffled_table(header, name_format), names)
    assert get_group_labels(table, None) == {f"{n:03}": f"group{n}" for n in range(1, 5)}


@pytest.mark.parametrize("header", ["No,Specimen", "ID,Patient ID"])
def test_two_numeric_candidate_scan_columns_are_rejected(tmp_path, header):
    with pytest.raises(InputError, match="could hold the scans' names"):
        read_table(tmp_path, create_shuffled_table(header), ["1", "2", "3", "4"])


def test_integer_measurement_is_not_a_candidate_scan_column(tmp_path):
    table, _ = read_table(tmp_path, "ID,weight_kg\n1,3\n2,3\n3,2\n4,1\n", ["1", "2", "3", "4"])
    assert table["4"] == {"weight_kg": "1"}


def test_year_of_a_date_matches_no_scan(tmp_path):
    table, _ = read_table(tmp_path, "id,scan date,group\n7,13/01/24,a\n24,14/01/23,b\n", ["24"])
    assert get_group_labels(table, None) == {"24": "b"}


def test_paths_disambiguate_equal_file_names(tmp_path):
    text = "file,group\nC:\\data\\pre\\p1.ply,a\npost/p1.ply,b\n"
    table, _ = read_table(tmp_path, text, ["pre_p1", "post_p1"])
    assert get_group_labels(table, None) == {"pre_p1": "a", "post_p1": "b"}


def test_sheets_that_disagree_are_refused_unless_one_is_hidden(tmp_path):
    book, path = openpyxl.Workbook(), tmp_path / "table.xlsx"
    for sheet, group in ((book.active, "old"), (book.create_sheet(), "final")):
        sheet.append(["scan", "group"])
        sheet.append(["007", group])
    book.save(path)
    with pytest.raises(InputError, match="two sheets that disagree"):
        read_covariates(path, NAMES)
    book.worksheets[0].sheet_state = "hidden"
    book.save(path)
    assert read_covariates(path, NAMES)[0] == {"007": {"group": "final"}}


@pytest.mark.parametrize(("name", "group"), [("Léa", "contrôle"), ("Muñoz", "niño"), ("Åsa", "≥6")])
@pytest.mark.parametrize("encoding", ["cp1252", "utf-8"])
@pytest.mark.parametrize("other_row_count", [2, 60])
def test_accented_text_is_decoded(tmp_path, name, group, encoding, other_row_count):
    rows = [f"scan;group\n{name};{group}", *(f"p{n};{group}" for n in range(other_row_count))]
    table, notes = read_table(tmp_path, "\n".join(rows).encode(encoding, "ignore"), [name])
    assert table == {name: {"group": group.encode(encoding, "ignore").decode(encoding)}}
    assert (NoteCode.ASSUMED_ENCODING in [note.code for note in notes]) == (encoding == "cp1252")


def test_unrecognized_column_that_mentions_a_role_is_noted(tmp_path):
    _, notes = read_table(tmp_path, "scan,Side of fusion,Age at surgery\n007,R,3\n", ["007"])
    assert [note.column_names[0] for note in notes] == ["Side of fusion", "Age at surgery"]
