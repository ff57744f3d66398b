"""Shows the columns of a table of covariates in a QTableWidget, with a role to choose for each."""

from collections.abc import Callable
from functools import partial
from typing import Any

import qt

from cranioshape.scene.panel import Panel
from cranioshape.schema.table_format import COLUMN_ROLES, ColumnSummary

_HEADERS = ("Column", "Role", "Example")


def _create_label(text: str) -> Any:
    label = qt.QLabel()
    label.textFormat, label.text, label.margin = qt.Qt.PlainText, text, 3
    return label


class ColumnRolesTable:
    def __init__(
        self, panel: Panel, table: Any, on_role_change: Callable[[str, str], None]
    ) -> None:
        """`on_role_change` receives a column's header, and the role that the user chose for it."""
        self._panel, self._table, self._on_role_change = panel, table, on_role_change
        self._columns: tuple[ColumnSummary, ...] = ()
        table.setColumnCount(len(_HEADERS))
        table.setHorizontalHeaderLabels(list(_HEADERS))
        table.horizontalHeader().stretchLastSection = True
        table.verticalHeader().visible = table.visible = False

    def _handle_role_change(self, header: str, combo_box: Any) -> None:
        self._on_role_change(header, combo_box.currentText)

    def show_columns(self, columns: tuple[ColumnSummary, ...]) -> None:
        """Show `columns`, or hide the table if there are none."""
        if columns == self._columns:
            return
        self._columns, table = columns, self._table
        table.setRowCount(len(columns))
        for row, column in enumerate(columns):
            combo_box = qt.QComboBox()
            combo_box.addItems(list(COLUMN_ROLES))
            combo_box.currentText = column.role
            on_change = partial(self._handle_role_change, column.name, combo_box)
            self._panel.connect_signal(combo_box, "currentIndexChanged(int)", on_change)
            widgets = (_create_label(column.name), combo_box, _create_label(column.example))
            for index, widget in enumerate(widgets):
                table.setCellWidget(row, index, widget)
        table.resizeColumnsToContents()
        table.visible = bool(columns)
