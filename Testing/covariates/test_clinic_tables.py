"""Headers, values and encodings as clinics write them, and the roles that users state."""

import csv
import io
import math
import random
import shutil
from datetime import date, timedelta
from pathlib import Path

import openpyxl
import pytest

from cranioshape.cli import main
from cranioshape.covariates.schema import get_group_labels, parse_covariates
from cranioshape.covariates.table import fill_blank_cells
from cranioshape.jobs.covariates import (
    add_covariates,
    load_covariates,
    read_covariates,
    summarize_table,
)
from cranioshape.schema.errors import InputError
from cranioshape.schema.notes import NoteCode
from cranioshape.schema.settings import Analysis
from cranioshape.schema.table_format import TableFormat
from cranioshape.shape_model.study import Study
from cranioshape.storage.model_file import ShapeModel
from cranioshape.trace.head_template import load_head_template

DAYS_PER_MONTH = 30.4375


@pytest.fixture
def write_columns(tmp_path):
    """Write a CSV file with the scans s0, s1, ..., and return its path and their names."""

    def write(columns, file_encoding="utf-8", delimiter=","):
        names = [f"s{index}" for index in range(len(next(iter(columns.values()))))]
        text = io.StringIO()
        rows = zip(names, *columns.values(), strict=True)
        csv.writer(text, delimiter=delimiter).writerows([["file", *columns], *rows])
        (tmp_path / "table.csv").write_bytes(text.getvalue().encode(file_encoding))
        return tmp_path / "table.csv", names

    return write


@pytest.fixture
def read_columns(write_columns):
    """Return the covariates of each row, and the notes."""

    def read(columns, roles=None, **options):
        path, names = write_columns(columns, **options)
        table_format = TableFormat.from_keywords(roles, None)
        table, notes = read_covariates(path, names, table_format=table_format)
        return list(parse_covariates(names, table).values()), notes

    return read


def get_field(covariates, name):
    return [getattr(each, name) for each in covariates]


@pytest.mark.parametrize(
    ("text", "expected_days"),
    [
        ("6 mo", 6 * DAYS_PER_MONTH),
        ("1y 3m", 365.25 + 3 * DAYS_PER_MONTH),
        ("1 year and 3 months old", 365.25 + 3 * DAYS_PER_MONTH),
        ("26 wk", 182),
        ("6w+2d", 44),
        ("1,5 yrs", 1.5 * 365.25),
        ("006M", 6 * DAYS_PER_MONTH),
        ("3/52", 21),
    ],
)
@pytest.mark.parametrize("header", ["Age", "PatientAge", "age_years"])
def test_unit_in_an_age_cell_is_obeyed(read_columns, header, text, expected_days):
    assert read_columns({header: [text]})[0][0].age_days == pytest.approx(expected_days)


@pytest.mark.parametrize("text", ["6", "6 mo 3", "3-6 mo", "<1 y", "6 km", "3 mo, 6 mo"])
def test_age_without_one_clear_unit_is_rejected(read_columns, text):
    with pytest.raises(InputError, match="has no unit"):
        read_columns({"Age": [text]})


@pytest.mark.parametrize(
    ("header", "cells", "is_unknown"),
    [
        ("age_months", ["999"], True),
        ("age_days", ["9999"], True),
        ("age_months", ["99", "3", "7", "12"], True),
        ("age_days", ["999", "90", "200", "310"], True),
        ("age_days", ["999", "90", "200", "700"], False),
        ("age_days", ["99", "90", "200", "310"], False),
        ("age_months", ["99 mo", "3", "7", "12"], False),
    ],
)
def test_code_for_an_unknown_age_is_no_age(read_columns, header, cells, is_unknown):
    covariates, notes = read_columns({header: cells})
    assert math.isnan(covariates[0].age_days) == is_unknown
    assert [note.code for note in notes] == [NoteCode.CELLS_READ_AS_EMPTY] * is_unknown


def test_unknown_sex_is_taken_from_another_visit(read_columns):
    covariates, _ = read_columns({"child": ["a", "a", "b"], "sex": ["U", "F", "U"]})
    assert get_field(covariates, "sex") == ["female", "female", ""]


@pytest.mark.parametrize("header", ["MRN", "record_id", "PatientID", "PATIENTID", "Hospital No."])
def test_person_column_outranks_row_numbers_and_ignores_leading_zeros(read_columns, header):
    columns = {"ID": [1, 2, 3, 4, 5], header: ["017", "17", "170", "P02", "p2"]}
    assert get_field(read_columns(columns)[0], "subject_id") == ["17", "17", "170", "p2", "p2"]


def test_synonyms_of_sex_and_side_are_read_if_their_values_fit(read_columns):
    covariates, notes = read_columns({"M/F": ["M", "F"], "Laterality": ["L", "right"]})
    assert [(c.sex, c.side) for c in covariates] == [("male", "left"), ("female", "right")]
    assert notes[0].message == "The column 'M/F' is read as sex."
    covariates, notes = read_columns({"Laterality": ["unilateral", "bilateral"]})
    assert (covariates[0].side, notes[0].code) == ("", NoteCode.UNUSED_COLUMN)
    with pytest.raises(InputError, match="'lfet' under 'side' is unclear"):
        read_columns({"Laterality": ["lfet", "right"]})


@pytest.mark.parametrize(
    "columns",
    [
        {"PatientBirthDate": ["20240102"], "StudyDate": ["20240403"]},
        {"D.O.B.": ["2024-01-02"], "Date of 3D photo": ["3 Apr 2024"], "Date of surgery": [""]},
        {"DOB (dd/mm/yyyy)": ["02/01/2024"], "Scan date": ["03/04/2024"]},
        {"DOB (dd/mm/yyyy)": ["02/01/2024"], "Scan date [M/D/Y]": ["4/3/24"]},
        {"Born (yy.mm.dd)": ["24.01.02"], "CT date (YYMMDD)": ["240403"]},
        {"dob": ["20240102"], "StudyDate": ["20240403"], "AcquisitionDate": ["20240403"]},
    ],
)
def test_date_headers_and_their_formats_are_understood(read_columns, columns):
    assert read_columns(columns)[0][0].age_days == 92


def test_unrecognized_column_whose_values_repeat_is_noted_until_its_role_is_stated(read_columns):
    columns = {"Fall": list("aabbcc"), "Gruppe": list("xxxxyy")}
    _, (note,) = read_columns(columns)
    assert (note.code, note.column_names) == (NoteCode.POSSIBLE_SUBJECT_COLUMN, ("Fall",))
    assert read_columns(columns, {"Fall": "none"})[1] == []
    assert get_field(read_columns(columns, {"fall": "child"})[0], "subject_id") == list("aabbcc")


def test_stated_roles_override_the_headers(read_columns):
    columns = {"child": ["yes", "yes"], "Fall": ["a", "b"], "Age": ["2", "3"], "Side": ["1", "2"]}
    columns |= {"Sex": ["1", "2"], "Geschlecht": ["m", "w"]}
    roles = {"Fall": "child", "Age": "age_weeks", "Side": "none", "Geschlecht": "sex"}
    covariates, _ = read_columns(columns, roles)
    assert [(c.subject_id, c.age_days, c.sex, c.side) for c in covariates] == [
        ("a", 14, "male", ""),
        ("b", 21, "female", ""),
    ]
    assert covariates[0].row["given_Side"] == "1"


def test_stated_scan_column_settles_two_columns_of_numbers(tmp_path):
    (tmp_path / "table.csv").write_text("No,Specimen,Dx\n1,2,a\n2,1,b\n")
    table_format = TableFormat((("Specimen", "scan"), ("Dx", "group")))
    table, _ = read_covariates(tmp_path / "table.csv", ["1", "2"], table_format=table_format)
    assert get_group_labels(table, None) == {"2": "a", "1": "b"}


@pytest.mark.parametrize(
    ("roles", "cause"),
    [
        ({"MRN": "child"}, r"has no column 'MRN' \(file, a, b\)"),
        ({"a": "person"}, "must be one of scan, child"),
        ({"a": "sex", "b": "sex"}, "2 columns are given the role sex"),
    ],
)
def test_stated_role_that_cannot_apply_is_rejected(read_columns, roles, cause):
    with pytest.raises(InputError, match=cause):
        read_columns({"a": ["F"], "b": ["F"]}, roles)


@pytest.mark.parametrize(
    ("cells", "expected"),
    [("+-", "+-"), ("+\u2212", "+\u2212"), ("a-", "a-"), ("+-a", "+-a"), ("ab-", "ab")],
)
def test_hyphen_is_a_group_or_else_is_noted(write_columns, cells, expected):
    table, notes = read_covariates(*write_columns({"group": list(cells)}))
    assert list(get_group_labels(table, None).values()) == list(expected)
    assert ["'-' names no group" in note.message for note in notes] == [True] * (cells != expected)


def test_unevaluated_formula_is_rejected_in_a_column_with_a_role(tmp_path):
    workbook, path = openpyxl.Workbook(), tmp_path / "table.xlsx"
    workbook.active.append(["scan", "age_months"])
    workbook.active.append(["a", "=150/30"])
    workbook.save(path)
    with pytest.raises(InputError, match="'a': under 'age_months', a formula has no stored"):
        read_covariates(path, ["a"])
    table_format = TableFormat((("age_months", "none"),))
    table, (note,) = read_covariates(path, ["a"], table_format=table_format)
    assert (table, note.code) == ({"a": {"given_age_months": ""}}, NoteCode.CELLS_READ_AS_EMPTY)


def test_blank_cell_overrides_no_value(tmp_path):
    (tmp_path / "table.csv").write_text("scan,sex,group\na,F,\na,,x\n")
    assert read_covariates(tmp_path / "table.csv", ["a"])[0] == {"a": {"sex": "F", "group": "x"}}
    values = {"sex": "female", "side": "left", "child": "this child", "age_months": 5}
    row = {"Gender": "U", "Side": "R", "patient": "", "age_days": "NA"}
    (filled,) = parse_covariates(["a"], {"a": fill_blank_cells(row, values)}).values()
    assert (filled.sex, filled.side, filled.subject_id) == ("female", "right", "this child")
    assert filled.age_days == 5 * DAYS_PER_MONTH
    assert fill_blank_cells({"age_days": "9"}, {"age_months": 5, "sex": None}) == {"age_days": "9"}


@pytest.mark.parametrize(
    ("label", "encoding"), [("контроль", "cp1251"), ("対照群", "shift_jis"), ("łódź", "cp1250")]
)
def test_other_code_page_gives_a_message_until_it_is_stated(write_columns, label, encoding):
    path, names = write_columns({"group": [label]}, encoding)
    assert "encoding" in summarize_table(path, names, TableFormat()).messages[0]
    expected = ({"s0": {"group": label}}, [])
    assert read_covariates(path, names, table_format=TableFormat((), encoding)) == expected
    # A stored encoding applies to a later table only if that is not Unicode.
    for file_encoding in (encoding, "utf-8"):
        path, names = write_columns({"group": [label]}, file_encoding)
        assert read_covariates(path, names, stored_format=TableFormat((), encoding)) == expected


@pytest.mark.parametrize("encoding", ["cyrillic-ish", "base64"])
def test_unknown_encoding_is_rejected(encoding):
    with pytest.raises(InputError, match="is not a text encoding"):
        TableFormat((), encoding)


def test_stated_roles_apply_to_later_tables_and_to_stored_rows(write_columns):
    empty_study = Study(load_head_template(), "pointnet", Analysis())
    path, names = write_columns({"Fall": ["a", "b"]})
    table_format = TableFormat((("Fall", "child"),))
    study = load_covariates(empty_study, path, names, table_format=table_format)
    assert load_covariates(study, path, names).covariates == study.covariates
    assert load_covariates(study, None, names).table_format == TableFormat()

    added_table = {"new": {"Fall": "a", "child": "a"}}
    for stored_study in (study, load_covariates(empty_study, path, names)):
        table = add_covariates(stored_study, added_table, [], names, table_format).covariates
        assert get_field(parse_covariates(table, table).values(), "subject_id") == list("aba")


def test_summary_gives_the_roles_even_if_a_cell_is_invalid(write_columns):
    summary = summarize_table(*write_columns({"MRN": ["", "7"], "Age": ["3", ""]}), TableFormat())
    assert [(column.name, column.role, column.example) for column in summary.columns] == [
        ("file", "scan", "s0"),
        ("MRN", "child", "7"),
        ("Age", "age", "3"),
    ]
    assert "'Age' has no unit" in summary.messages[0]


@pytest.mark.parametrize("roles", [(), (("Dx", "scan"),)])
def test_summary_lists_the_columns_if_the_scan_column_is_unclear(tmp_path, roles):
    (tmp_path / "table.csv").write_text("No,Specimen,Dx\n1,2,a\n2,1,b\n")
    summary = summarize_table(tmp_path / "table.csv", ["1", "2"], TableFormat(roles))
    assert [column.name for column in summary.columns] == ["No", "Specimen", "Dx"]
    assert "the scans' names" in summary.messages[0]


def test_model_stores_the_commands_roles_and_encoding(tmp_path):
    directory, path = tmp_path / "model", tmp_path / "table.csv"
    shutil.copytree(Path(__file__).parents[1] / "data/outputs-0.4.0/model", directory)
    command = ["rebuild", str(directory), "--covariates", str(path)]
    options = ["--column", "Фамилия=child", "--encoding", "cp1251"]
    assert main([*command[:2], *options]) == 1
    for person, stated_options in (("Иванов", options), ("Петров", [])):
        path.write_bytes(f"scan;Фамилия\na;{person}\nb;{person}\nc;Орлов\n".encode("cp1251"))
        assert main([*command, *stated_options]) == 0
        children = ShapeModel.load(directory / "model.npz").children
        assert list(children) == [person.lower()] * 2  # the model excludes c


def test_random_dates_give_the_right_ages_or_a_note(read_columns):
    generator, derived_count = random.Random(0), 0
    patterns = ["%d.%m.%y", "%y.%m.%d", "%d/%m/%Y", "%m/%d/%Y", "%m/%d/%y", "%d-%m-%y", "%Y%m%d"]
    for _ in range(150):
        pattern, row_count = generator.choice(patterns), generator.randint(1, 12)
        ages_days = [generator.randint(1, 700) for _ in range(row_count)]
        births = [date(2021, 1, 1) + timedelta(generator.randint(0, 1000)) for _ in ages_days]
        scans = [birth + timedelta(age) for birth, age in zip(births, ages_days, strict=True)]
        columns = {"DOB": births, "Scan date": scans}
        covariates, notes = read_columns(
            {column: [day.strftime(pattern) for day in days] for column, days in columns.items()}
        )
        if NoteCode.AGES_NOT_DERIVED not in [note.code for note in notes]:
            assert get_field(covariates, "age_days") == ages_days, (pattern, births, scans)
            derived_count += 1
    assert derived_count > 110


def test_random_layouts_of_one_table_give_the_same_covariates(read_columns):
    generator = random.Random(1)
    for _ in range(60):
        subjects = [generator.randint(1, 5) for _ in range(generator.randint(1, 8))]
        months = [generator.randint(0, 40) for _ in subjects]
        format_age = generator.choice([lambda m: f"{m} mo", lambda m: f"{m // 12}y {m % 12}m"])
        sexes = generator.choice([("F", "M"), (" girl", "Boy "), ("female", "MALE")])
        columns = [
            (
                ("MRN", "Patient no", "id"),
                [str(n).zfill(generator.randint(1, 3)) for n in subjects],
            ),
            (("Age", "Age at photo", "age_days"), list(map(format_age, months))),
            (("M/F", "Gender", "PatientSex"), [sexes[subject % 2] for subject in subjects]),
            (("Notes",), ["".join(generator.choices(',;"\n\té a', k=4)) for _ in subjects]),
        ]
        generator.shuffle(columns)
        covariates, _ = read_columns(
            {generator.choice(headers): cells for headers, cells in columns},
            file_encoding=generator.choice(["utf-8", "utf-8-sig", "utf-16"]),
            delimiter=generator.choice(",;\t"),
        )
        assert [(c.subject_id, c.sex, c.age_days / DAYS_PER_MONTH) for c in covariates] == [
            (str(subject), ("female", "male")[subject % 2], pytest.approx(age))
            for subject, age in zip(subjects, months, strict=True)
        ]


def test_random_cells_raise_only_input_errors(read_columns):
    generator = random.Random(2)
    headers = ["age", "age_days", "sex", "side", "scale", "MRN", "dob", "scan date", "group", "M/F"]
    tokens = ["", "0", "12", "999", "2024", "/", ".", "-", " ", "mo", "y", "F", "1e999", "²", "٣"]
    read_count = 0
    for _ in range(400):
        columns = {
            header: ["".join(generator.choices(tokens, k=generator.randint(1, 5))) for _ in "ab"]
            for header in generator.sample(headers, 2)
        }
        try:
            covariates, _ = read_columns(columns)
        except InputError:
            continue
        read_count += 1
        assert not any(each.age_days < 0 or math.isinf(each.age_days) for each in covariates)
    assert read_count > 50
