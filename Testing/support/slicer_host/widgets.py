"""CTK's and Slicer's widgets, with the properties, slots and signals of their headers."""

from xml.etree import ElementTree

import vtk
from PySide6 import QtCore, QtUiTools, QtWidgets
from PySide6.QtCore import Qt, Signal


def _arrange_in_row(parent, *children):
    layout = QtWidgets.QHBoxLayout(parent)
    layout.setContentsMargins(0, 0, 0, 0)
    for child in children:
        layout.addWidget(child, int(child is children[0]))


def _forward_property(child, getter):
    setter = "set" + getter[0].upper() + getter[1:]
    return property(
        lambda self: getattr(getattr(self, child), getter)(),
        lambda self, value: getattr(getattr(self, child), setter)(value),
    )


class qMRMLWidget(QtWidgets.QWidget):
    PROPERTIES = {}


class ctkCollapsibleButton(QtWidgets.QWidget):
    PROPERTIES = {"text": "QString", "collapsed": "bool"}
    text = _forward_property("_header", "text")

    def __init__(self, parent=None):
        super().__init__(parent)
        self._header = QtWidgets.QToolButton(self, checkable=True)
        self._header.setToolButtonStyle(Qt.ToolButtonTextBesideIcon)
        self._header.setArrowType(Qt.DownArrow)
        self._header.toggled.connect(self._set_collapsed)
        self.setContentsMargins(0, 24, 0, 0)

    collapsed = property(
        lambda self: self._header.isChecked(), lambda self, value: self._header.setChecked(value)
    )

    def _set_collapsed(self, is_collapsed):
        self._header.setArrowType(Qt.RightArrow if is_collapsed else Qt.DownArrow)
        self.setMaximumHeight(24 if is_collapsed else 16777215)

    def resizeEvent(self, event):
        self._header.setGeometry(0, 0, self.width(), 24)


class ctkPathLineEdit(QtWidgets.QWidget):
    PROPERTIES = {
        "currentPath": "QString",
        "filters": "Filters",
        "nameFilters": "QStringList",
        "options": "Options",
        "showHistoryButton": "bool",
        "sizeAdjustPolicy": "SizeAdjustPolicy",
    }
    SIGNALS = ("currentPathChanged(QString)",)
    currentPathChanged = Signal(str)
    currentPath = _forward_property("line_edit", "text")

    def __init__(self, parent=None):
        super().__init__(parent)
        self.line_edit = QtWidgets.QLineEdit()
        # CTK emits the signal only for paths that its validator accepts, never for an empty one.
        self.line_edit.textChanged.connect(lambda text: text and self.currentPathChanged.emit(text))
        _arrange_in_row(self, self.line_edit, QtWidgets.QToolButton(text="..."))


class ctkSliderWidget(QtWidgets.QWidget):
    PROPERTIES = dict.fromkeys(("value", "minimum", "maximum", "singleStep", "pageStep"), "double")
    PROPERTIES |= {"decimals": "int", "suffix": "QString"}
    SIGNALS = ("valueChanged(double)",)
    valueChanged = Signal(float)
    value, minimum, maximum, singleStep, decimals, suffix = (
        _forward_property("input_widget", name)
        for name in ("value", "minimum", "maximum", "singleStep", "decimals", "suffix")
    )

    def __init__(self, parent=None):
        super().__init__(parent)
        self.input_widget, self._slider = (
            QtWidgets.QDoubleSpinBox(),
            QtWidgets.QSlider(Qt.Horizontal),
        )
        self.input_widget.valueChanged.connect(self.valueChanged)
        self.input_widget.valueChanged.connect(self._update_slider)
        _arrange_in_row(self, self._slider, self.input_widget)

    def _update_slider(self):
        self._slider.setValue(
            int(99 * (self.value - self.minimum) / (self.maximum - self.minimum or 1))
        )

    def showEvent(self, event):
        self._update_slider()


class qMRMLNodeComboBox(QtWidgets.QWidget):
    PROPERTIES = dict.fromkeys(
        ("addEnabled", "removeEnabled", "noneEnabled", "showChildNodeTypes"), "bool"
    ) | {"nodeTypes": "QStringList", "noneDisplay": "QString"}
    SLOTS = ("setMRMLScene", "currentNode", "setCurrentNode")
    SIGNALS = ("currentNodeChanged(vtkMRMLNode*)", "nodeActivated(vtkMRMLNode*)")
    currentNodeChanged, nodeActivated = Signal(object), Signal(object)
    noneEnabled, showChildNodeTypes, noneDisplay = False, True, "None"

    def __init__(self, parent=None):
        super().__init__(parent)
        self._scene, self._selected_nodes, self.input_widget = None, [], QtWidgets.QComboBox()
        _arrange_in_row(self, self.input_widget)

    def list_nodes(self):
        return [
            node
            for node in self._scene.GetNodes()
            if not node.GetHideFromEditors()
            and any(
                node.IsA(node_type) if self.showChildNodeTypes else node.GetClassName() == node_type
                for node_type in self.nodeTypes
            )
        ]

    def setMRMLScene(self, scene):
        self._scene = scene
        scene.AddObserver(scene.NodeRemovedEvent, lambda *_: self._on_node_removed())
        # Slicer's selectors rebuild their rows after an import, ahead of other observers.
        scene.AddObserver(scene.EndImportEvent, lambda *_: self._select_nodes([]), 1.0)
        self._select_nodes([])

    def _on_node_removed(self):
        is_removed = self._selected_nodes and self._selected_nodes[0] not in self.list_nodes()
        self._select_nodes(self.list_nodes()[-1:] if is_removed else self._selected_nodes)

    def activate(self, node):
        """Select `node`, and emit the signals of a user's selection."""
        assert node is None or node in self.list_nodes()
        self._select_nodes([node])
        self.nodeActivated.emit(node)

    def _select_nodes(self, nodes):
        previous_nodes, available_nodes = self._selected_nodes, self.list_nodes()
        self._selected_nodes = [node for node in available_nodes if node in nodes]
        self.input_widget.clear()
        self.input_widget.addItem(
            ", ".join(node.GetName() for node in self._selected_nodes) or self.noneDisplay
        )
        if self._selected_nodes != previous_nodes:
            self._emit_selection_changed()

    def _emit_selection_changed(self):
        self.currentNodeChanged.emit(self.currentNode())

    def currentNode(self):
        return next(iter(self._selected_nodes), None)

    def setCurrentNode(self, node):
        self._select_nodes([node])


class qMRMLCheckableNodeComboBox(qMRMLNodeComboBox):
    SLOTS = (*qMRMLNodeComboBox.SLOTS, "checkedNodes", "setCheckState")
    SIGNALS = ("checkedNodesChanged()",)
    checkedNodesChanged = Signal()

    def _emit_selection_changed(self):
        self.checkedNodesChanged.emit()

    def _on_node_removed(self):
        self._select_nodes(self._selected_nodes)

    def checkedNodes(self):
        return self._selected_nodes

    def setCheckState(self, node, state):
        others = [other for other in self._selected_nodes if other is not node]
        self._select_nodes([*others, node] if state == Qt.Checked else others)


class qMRMLPlotView(QtWidgets.QWidget):
    SIGNALS = ("dataSelected(vtkStringArray*, vtkCollection*)",)
    dataSelected = Signal(object, object)


class qMRMLPlotWidget(QtWidgets.QWidget):
    SLOTS = ("plotView", "mrmlPlotViewNode")

    def __init__(self, view_node):
        super().__init__()
        self._view, self._view_node = qMRMLPlotView(self), view_node

    def plotView(self):
        return self._view

    def mrmlPlotViewNode(self):
        return self._view_node

    def click_point(self, series, row_index):
        """Emit the selection of one point, if the view's interaction mode selects points."""
        series_ids, selections, rows = (
            vtk.vtkStringArray(),
            vtk.vtkCollection(),
            vtk.vtkIdTypeArray(),
        )
        series_ids.InsertNextValue(series.GetID())
        rows.InsertNextValue(row_index)
        selections.AddItem(rows)
        if self._view_node.GetInteractionMode() == self._view_node.InteractionModeSelectPoints:
            self._view.dataSelected.emit(series_ids, selections)


CUSTOM_WIDGETS = {
    each.__name__: each
    for each in (
        qMRMLWidget,
        ctkCollapsibleButton,
        ctkPathLineEdit,
        ctkSliderWidget,
        qMRMLNodeComboBox,
        qMRMLCheckableNodeComboBox,
    )
}
_VALUE_PARSERS = {
    "bool": lambda value: value.text == "true",
    "number": lambda value: int(value.text),
    "double": lambda value: float(value.text),
    "stringlist": lambda value: [each.text for each in value],
}


class QUiLoader(QtUiTools.QUiLoader):
    """Refuses a .ui file that sets a property which its widget lacks."""

    SLOTS = ("load",)

    def load(self, file):
        tree, custom_properties = ElementTree.fromstring(file.readAll().data()), []
        for each in CUSTOM_WIDGETS.values():
            self.registerCustomWidget(each)
        for widget in tree.iter("widget"):
            for each in widget.findall("property"):
                if each.get("name") in getattr(
                    CUSTOM_WIDGETS.get(widget.get("class")), "PROPERTIES", ()
                ):
                    value = _VALUE_PARSERS.get(each[0].tag, lambda value: value.text)(each[0])
                    custom_properties.append((widget.get("name"), each.get("name"), value))
                    widget.remove(each)
        buffer = QtCore.QBuffer()
        buffer.setData(ElementTree.tostring(tree))
        buffer.open(QtCore.QIODevice.ReadOnly)
        root = super().load(buffer)
        widgets_by_name = {each.objectName(): each for each in root.findChildren(QtWidgets.QWidget)}
        for widget, name, value in custom_properties:
            setattr(widgets_by_name[widget], name, value)
        for name, widget in widgets_by_name.items():
            unknown_properties = [
                bytes(property_name)
                for property_name in widget.dynamicPropertyNames()
                if not bytes(property_name).startswith(b"_")
            ]
            assert not unknown_properties, f"{name} has no property {unknown_properties}"
        return root
