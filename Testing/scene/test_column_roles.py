import pytest

from cranioshape.schema.table_format import ColumnSummary

pytestmark = pytest.mark.slicer


def test_roles_are_shown_as_plain_text_and_only_the_users_choice_is_reported(open_panel):
    import qt

    from cranioshape.scene.column_roles import ColumnRolesTable

    table, choices = qt.QTableWidget(), []
    editor = ColumnRolesTable(open_panel("TRACE"), table, lambda *choice: choices.append(choice))
    editor.show_columns((ColumnSummary("file", "scan", "a"), ColumnSummary("<b>", "none", "17")))
    assert [table.cellWidget(row, 1).currentText for row in (0, 1)] == ["scan", "none"]
    header_label = table.cellWidget(1, 0)
    assert (header_label.text, header_label.textFormat) == ("<b>", qt.Qt.PlainText)
    assert (table.visible, choices) == (True, [])

    table.cellWidget(1, 1).currentText = "child"
    assert choices == [("<b>", "child")]
    editor.show_columns(())
    assert not table.visible
