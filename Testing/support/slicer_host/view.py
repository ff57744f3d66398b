"""A 3D view that Slicer's own displayable managers draw, without a display."""

import numpy as np
import slicer
import vtk
from vtkmodules.util.numpy_support import vtk_to_numpy


class View:
    def __init__(self, app, size=(800, 700)):
        scene = slicer.mrmlScene
        node = scene.GetFirstNodeByClass("vtkMRMLViewNode") or scene.AddNewNodeByClass(
            "vtkMRMLViewNode"
        )
        node.SetLayoutName("1")
        node.SetMappedInLayout(1)
        self._window, self._renderer = vtk.vtkRenderWindow(), vtk.vtkRenderer()
        self._window.SetOffScreenRendering(1)
        self._window.SetSize(*size)
        self._window.AddRenderer(self._renderer)
        self._renderer.SetGradientBackground(True)
        self._renderer.SetBackground(node.GetBackgroundColor())
        self._renderer.SetBackground2(node.GetBackgroundColor2())
        self._interactor = vtk.vtkGenericRenderWindowInteractor()
        self._interactor.SetRenderWindow(self._window)
        factory = slicer.vtkMRMLThreeDViewDisplayableManagerFactory.GetInstance()
        factory.SetMRMLApplicationLogic(app.logic)
        for name in ("Camera", "Model", "ColorLegend", "Markups"):
            if not factory.IsDisplayableManagerRegistered(f"vtkMRML{name}DisplayableManager"):
                factory.RegisterDisplayableManager(f"vtkMRML{name}DisplayableManager")
        self._managers = factory.InstantiateDisplayableManagers(self._renderer)
        self._managers.SetMRMLDisplayableNode(node)

    def close(self):
        """In slicer-core, importing any scene that has a folder item hangs an open view."""
        self._managers.SetMRMLDisplayableNode(None)

    def render_pixels(self):
        self._renderer.ResetCameraClippingRange()
        self._window.Render()
        capture_filter = vtk.vtkWindowToImageFilter(input=self._window)
        capture_filter.Update()
        values = vtk_to_numpy(capture_filter.GetOutput().GetPointData().GetScalars())
        return np.flipud(values.reshape(*self._window.GetSize()[::-1], -1))
