"""The host must reject what PythonQt rejects, or the other tests here prove little."""

import pytest

pytestmark = pytest.mark.slicer


def test_host_enforces_pythonqt_restrictions(app, open_panel):
    import qt
    import shiboken6
    from slicer_host import pythonqt

    ui, edit = open_panel("TRACE").ui, qt.QLineEdit()
    with pytest.raises(TypeError):
        edit.text()
    for widget, name, value in [
        (edit, "mine", 1),
        (edit, "text", 5),
        (edit, "clear", None),
        (ui.backbone, "count", 1),
    ]:
        with pytest.raises(AttributeError):
            setattr(widget, name, value)
    for widget, name in [
        (ui.template, "setNodeTypes"),
        (ui.template, "list_nodes"),
        (qt.Qt, "CheckState"),
    ]:
        with pytest.raises(AttributeError):
            getattr(widget, name)
    with pytest.raises(ValueError, match="keyword"):
        ui.backbone.addItem(text="x")
    assert qt.Qt.Checked == 2

    received, button = [], qt.QPushButton()
    button.connect("clicked(bool)", lambda index=7: received.append(index))
    button.connect("clicked()", lambda: 1 / 0)
    assert not button.connect("clicked(int)", print)
    button.click()
    assert received == [False]
    assert [type(error) for error in pythonqt.handler_errors] == [ValueError, ZeroDivisionError]
    pythonqt.handler_errors.clear()

    shiboken6.delete(pythonqt.unwrap(edit))
    with pytest.raises(ValueError, match="destroyed"):
        _ = edit.text


@pytest.mark.parametrize("module", ["TRACE", "ImplantCompletion"])
def test_every_control_has_a_tooltip_and_the_module_has_help_and_an_icon(open_panel, module):
    from pathlib import Path

    import slicer

    panel, passive_classes = (
        open_panel(module),
        ("QLabel", "QWidget", "QProgressBar", "qMRMLWidget"),
    )
    controls = [
        widget
        for name, widget in vars(panel.ui).items()
        if not name.startswith("qt_") and not name.endswith("_section")
        if widget.isWidgetType() and widget.className() not in passive_classes
    ]
    assert len(controls) > 15
    assert [widget.name for widget in controls if not widget.toolTip] == []
    assert "Load demo data" in getattr(slicer.modules, module.lower()).helpText
    assert Path(panel.resourcePath(f"Icons/{module}.png")).exists()
