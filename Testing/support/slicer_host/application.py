"""The application: a real scene with its logics, the `qt` module, dialogs and module loading."""

import importlib.util
import os
import subprocess
import sys
import time
from pathlib import Path
from types import ModuleType, SimpleNamespace

os.environ["QT_QPA_PLATFORM"] = "offscreen"

import slicer
import vtk
from PySide6 import QtCore, QtGui, QtTest, QtWidgets

from slicer_host import modules, pythonqt, widgets
from slicer_host.pythonqt import ClassWrapper, unwrap, wrap, wrap_callable

_LOGIC_CLASS_NAMES = {
    "Colors": "ColorLogic",
    "Models": "ModelsLogic",
    "Volumes": "VolumesLogic",
    "Markups": "MarkupsLogic",
    "Tables": "TablesLogic",
    "Plots": "PlotsLogic",
    "Transforms": "TransformLogic",
    "Cameras": "CamerasModuleLogic",
    "Segmentations": "SegmentationsModuleLogic",
    "SubjectHierarchy": "SubjectHierarchyModuleLogic",
}


class _ModuleInfo:
    __slots__ = ("acknowledgementText", "categories", "contributors", "helpText", "path", "title")


@vtk.calldata_type(vtk.VTK_OBJECT)
def _remove_hierarchy_item(scene, _, node):
    """The application's subject-hierarchy plugins do this."""
    hierarchy = scene.GetFirstNodeByClass("vtkMRMLSubjectHierarchyNode")
    if hierarchy and (item := hierarchy.GetItemByDataNode(node)):
        hierarchy.RemoveItem(item, False, False)


class Application:
    """One instance per process. Dialogs are recorded, and answered from `dialog_answers`."""

    def __init__(self, home_directory, has_window=True):
        self.dialogs, self.dialog_answers, self.logics = [], [], {}
        self._windows, self._modules, self._panels = [], {}, {}
        self._browser_log_path = home_directory / "opened_urls.txt"
        self.qt = QtWidgets.QApplication(["Slicer"])
        self.qt.setStyle("Fusion")
        self.window = QtWidgets.QWidget()
        pythonqt.record_errors()
        self._install_qt(home_directory)
        self._install_scene(home_directory)
        self._install_programs(home_directory)
        os.environ["CRANIOSHAPE_HOME"] = str(home_directory / "cranioshape")
        startup_environment = dict(os.environ)
        # Slicer's launcher adds its own libraries, which other programs must not load.
        os.environ["LD_LIBRARY_PATH"] = os.pathsep.join(
            filter(None, [str(home_directory / "Slicer-lib"), os.environ.get("LD_LIBRARY_PATH")])
        )
        sys.modules["slicer.ScriptedLoadableModule"] = slicer.ScriptedLoadableModule = modules
        slicer.util.messageBox = self._show_message_box
        slicer.util.mainWindow = lambda: wrap(self.window) if has_window else None
        slicer.util.forceRenderAllViews = self.qt.processEvents
        slicer.util.loadLabelVolume = lambda path: self.logics["Volumes"].AddArchetypeVolume(
            path, Path(path).stem, 1
        )
        slicer.util.getModuleWidget = self._get_module_widget
        slicer.util.selectModule = lambda name: self._get_module_widget(name).enter()
        layout = self.layout = slicer.mrmlScene.AddNewNodeByClass("vtkMRMLLayoutNode")
        self.plot_widget = widgets.qMRMLPlotWidget(slicer.vtkMRMLPlotViewNode())
        manager = SimpleNamespace(
            setLayout=layout.SetViewArrangement,
            mrmlSliceLogics=vtk.vtkCollection,
            plotViewCount=1,
            plotWidget=lambda _: wrap(self.plot_widget),
        )
        slicer.app = SimpleNamespace(
            applicationName="Slicer",
            defaultScenePath=str(home_directory / "Documents"),
            startupWorkingPath=str(Path.cwd()),
            temporaryPath=str(home_directory),
            applicationLogic=lambda: self.logic,
            layoutManager=lambda: manager if has_window else None,
            processEvents=self.qt.processEvents,
            startupEnvironment=lambda: SimpleNamespace(
                keys=startup_environment.keys, value=startup_environment.get
            ),
            testingEnabled=lambda: False,
        )

    def _install_qt(self, home_directory):
        settings = QtCore.QSettings(str(home_directory / "Slicer.ini"), QtCore.QSettings.IniFormat)
        qt = sys.modules["qt"] = ModuleType("qt")

        def find_qt_class(name):
            for source in (QtCore, QtGui, QtWidgets):
                if name.startswith("Q") and hasattr(source, name):
                    return ClassWrapper(getattr(source, name))
            raise AttributeError(name)

        qt.__getattr__, qt.QUiLoader = find_qt_class, ClassWrapper(widgets.QUiLoader)
        qt.QSettings = lambda: wrap(settings)
        qt.QDesktopServices = SimpleNamespace(
            openUrl=wrap_callable(lambda url: not subprocess.call(["xdg-open", url.toString()]))
        )
        # PythonQt's return a string, where PySide's return a pair.
        get_dialog_path = wrap_callable(
            lambda parent, caption, *_: str(self._pop_dialog_answer(caption))
        )
        qt.QFileDialog = SimpleNamespace(
            getExistingDirectory=get_dialog_path, getSaveFileName=get_dialog_path
        )

    def _install_scene(self, home_directory):
        scene = slicer.mrmlScene = slicer.vtkMRMLScene()
        self.logic = slicer.vtkSlicerApplicationLogic()
        self.logic.SetMRMLScene(scene)
        slicer.modules = SimpleNamespace()
        for name, class_name in _LOGIC_CLASS_NAMES.items():
            logic = self.logics[name] = getattr(slicer, f"vtkSlicer{class_name}")()
            logic.SetMRMLApplicationLogic(self.logic)
            self.logic.SetModuleLogic(name, logic)
            logic.SetMRMLScene(scene)
            setattr(
                slicer.modules,
                name.lower(),
                SimpleNamespace(logic=lambda module_logic=logic: module_logic),
            )
        scene.AddObserver(scene.NodeAboutToBeRemovedEvent, _remove_hierarchy_item)
        self._remote_io_logic = slicer.vtkMRMLRemoteIOLogic()
        self._remote_io_logic.SetMRMLScene(scene)
        self._remote_io_logic.GetCacheManager().SetRemoteCacheDirectory(
            str(home_directory / "cache")
        )
        self._remote_io_logic.AddDataIOToScene()

    def _install_programs(self, home_directory):
        scripts = {
            # Like Slicer's, this PythonSlicer stays as the parent of the real interpreter.
            "PythonSlicer": f'"{sys.executable}" "$@"\nexit $?',
            # Like a browser, it fails with Slicer's libraries.
            "xdg-open": 'case "$LD_LIBRARY_PATH" in *Slicer-lib*) exit 4;; esac\n'
            f'echo "$1" >> "{self._browser_log_path}"',
        }
        directory = home_directory / "bin"
        directory.mkdir(exist_ok=True)
        for name, script in scripts.items():
            (directory / name).write_text(f"#!/bin/sh\n{script}\n")
            (directory / name).chmod(0o755)
        os.environ["PATH"] = f"{directory}{os.pathsep}{os.environ['PATH']}"
        self._browser_log_path.touch()

    @property
    def opened_paths(self):
        """The files that the browser has opened, oldest first."""
        urls = self._browser_log_path.read_text().splitlines()
        return [QtCore.QUrl(url).toLocalFile() for url in urls]

    def _get_module_widget(self, name):
        """Return the module's latest panel. Like Slicer, create one if it has none."""
        panel = self._panels.get(name)
        is_open = panel and panel._timer.active
        return panel if is_open else self.open_panel(self._modules[name])

    def _pop_dialog_answer(self, question):
        assert self.dialog_answers, f"dialog_answers is empty at the dialog: {question}"
        return self.dialog_answers.pop(0)

    def _show_message_box(self, text, standardButtons=0, **_):
        self.dialogs.append(text)
        buttons = QtWidgets.QMessageBox.StandardButton
        is_question = standardButtons & buttons.Cancel.value
        return (
            buttons.Ok if not is_question or self._pop_dialog_answer(text) else buttons.Cancel
        ).value

    def load_modules(self, directory):
        """Run every script in `directory`, as Slicer does at start-up."""
        sys.path.append(str(directory))
        loaded_modules = {}
        for path in sorted(Path(directory).glob("*.py")):
            spec = importlib.util.spec_from_file_location(path.stem, path)
            module = loaded_modules[path.stem] = sys.modules[path.stem] = (
                importlib.util.module_from_spec(spec)
            )
            spec.loader.exec_module(module)
            info = _ModuleInfo()
            info.path = str(path)
            setattr(slicer.modules, path.stem.lower(), info)
            getattr(module, path.stem)(info)
        self._modules |= loaded_modules
        return loaded_modules

    def open_panel(self, module):
        window = QtWidgets.QWidget()
        QtWidgets.QVBoxLayout(window)
        panel = getattr(module, f"{module.__name__}Widget")(wrap(window))
        self._panels[module.__name__] = panel
        panel.setup()
        panel.enter()
        self.window = QtWidgets.QScrollArea(widgetResizable=True)
        self.window.setWidget(window)
        self.window.resize(470, 800)
        self.window.show()
        self._windows.append(self.window)
        return panel

    def close_panels(self):
        """Do as Slicer does when it exits."""
        for panel in self._panels.values():
            panel.cleanup()

    def click(self, button):
        assert button.enabled, f"{button.name} is disabled"
        QtTest.QTest.mouseClick(unwrap(button), QtCore.Qt.LeftButton)

    def select_node(self, selector, node):
        unwrap(selector).activate(node)

    def run_until(self, is_done, timeout_s=600):
        deadline_s = time.monotonic() + timeout_s
        while not is_done():
            assert time.monotonic() < deadline_s, f"is_done() is still false after {timeout_s} s"
            self.qt.processEvents()
            time.sleep(0.002)
        errors, pythonqt.handler_errors[:] = pythonqt.handler_errors[:], []
        assert not errors

    def wait_until_idle(self, panel):
        """Run the event loop until `panel` is idle, and return the texts of its dialogs."""
        unwrap(panel._timer).timeout.emit()
        self.run_until(lambda: not panel.logic.worker.is_busy and not panel.ui.working.visible)
        dialogs, self.dialogs = self.dialogs, []
        return dialogs

    def click_and_wait(self, panel, button_name):
        self.click(getattr(panel.ui, button_name))
        return self.wait_until_idle(panel)
