"""Display properties of results: colours, legends, plots and the camera."""

from collections.abc import Sequence

import numpy as np
import slicer

from cranioshape.geometry.mesh import Mesh, normalize_vectors
from cranioshape.geometry.transforms import transform_points
from cranioshape.io.files import RAS_TO_LPS
from cranioshape.reports.colours import NO_VALUE_RGB, map_to_colours
from cranioshape.scene.nodes import Node

_COLOUR_COUNT = 256


def _ensure_colour_table(name: str) -> Node:
    """Return the reports' colour map `name` as a node, which is saved with the scene."""
    title = f"CranioShape {name}"
    node = slicer.mrmlScene.GetFirstNode(title, "vtkMRMLColorTableNode")
    if node is None:
        node = slicer.mrmlScene.AddNewNodeByClass("vtkMRMLColorTableNode", title)
        node.SetTypeToUser()
        node.SetNumberOfColors(_COLOUR_COUNT)
        for index, rgb in enumerate(
            map_to_colours(np.arange(_COLOUR_COUNT), 0, _COLOUR_COUNT - 1, name).tolist()
        ):
            node.SetColor(index, str(index), *rgb, 1.0)
    node.GetLookupTable().SetNanColor(*NO_VALUE_RGB, 1.0)  # which scenes do not save
    return node


def set_visible(node: Node | None, is_visible: bool) -> None:
    if node and node.GetDisplayNode():
        node.GetDisplayNode().SetVisibility(is_visible)


def set_solid_colour(model: Node, rgb: Sequence[float], opacity: float = 1.0) -> None:
    display = model.GetDisplayNode()
    display.SetColor(*rgb)
    display.SetOpacity(opacity)
    display.SetScalarVisibility(False)
    if legend := slicer.vtkSlicerColorLogic.GetColorLegendDisplayNode(model):
        legend.SetVisibility(False)


def colour_by_array(model: Node, array_name: str, title: str, low: float, high: float) -> None:
    """Colour a model by a point array, with a legend. A negative `low` makes it diverging."""
    display = model.GetDisplayNode()
    with slicer.util.NodeModify(display):
        display.SetActiveScalar(array_name, 0)  # of the points
        display.SetAndObserveColorNodeID(
            _ensure_colour_table("signed" if low < 0 else "rising").GetID()
        )
        display.SetScalarRangeFlag(display.UseManualScalarRange)
        display.SetScalarRange(low, high)
        display.SetScalarVisibility(True)
    legend = slicer.vtkSlicerColorLogic.AddDefaultColorLegendDisplayNode(model)
    with slicer.util.NodeModify(legend):
        legend.SetTitleText(title)
        legend.SetUseColorNamesForLabels(False)
        legend.SetLabelFormat("%.1f" if high >= 2 else "%.2f")
        legend.SetSize(0.09, 0.4)
        legend.SetPosition(0.98, 0.8)
        legend.SetVisibility(True)


def set_threshold(model: Node, array_name: str, min_value: float | None) -> None:
    """Hide `model` where the point array is below `min_value`; with None, show all of it."""
    display = model.GetDisplayNode()
    with slicer.util.NodeModify(display):
        display.SetActiveScalar(array_name, 0)
        # Slicer thresholds only the scalars that it shows, so they get a constant colour map.
        display.SetAndObserveColorNodeID(_ensure_colour_table("skin").GetID())
        display.SetScalarVisibility(min_value is not None)
        display.SetThresholdRange(min_value or 0, 1e30)
        display.SetThresholdEnabled(min_value is not None)


def frame_mesh(mesh_lps: Mesh, view_direction_lps: np.ndarray, up_lps: np.ndarray) -> None:
    """Frame a mesh in the first 3D view, at any scale and position."""
    camera = slicer.mrmlScene.GetFirstNodeByClass("vtkMRMLCameraNode")
    if camera is None:
        return
    vertices_ras = transform_points(RAS_TO_LPS, mesh_lps.vertices)
    centre_ras = (vertices_ras.min(0) + vertices_ras.max(0)) / 2
    radius = 1.35 * np.linalg.norm(vertices_ras - centre_ras, axis=1).max()
    distance = radius / np.tan(np.radians(camera.GetViewAngle() / 2))
    camera.SetFocalPoint(*centre_ras)
    camera.SetPosition(
        *(
            centre_ras
            + distance * normalize_vectors(transform_points(RAS_TO_LPS, view_direction_lps))
        )
    )
    camera.SetViewUp(*normalize_vectors(transform_points(RAS_TO_LPS, up_lps)))
    camera.GetCamera().OrthogonalizeViewUp()
    camera.SetParallelScale(radius)
    camera.ResetClippingRange()


def show_chart(chart: Node) -> None:
    slicer.modules.plots.logic().ShowChartInLayout(chart)


def show_table(table: Node) -> None:
    slicer.app.layoutManager().setLayout(slicer.vtkMRMLLayoutNode.SlicerLayout3DTableView)
    slicer.app.applicationLogic().GetSelectionNode().SetActiveTableID(table.GetID())
    slicer.app.applicationLogic().PropagateTableSelection()


def show_overlay_volume(volume: Node, max_value: float) -> None:
    """Show `volume` over the slices, transparent where it is zero."""
    display = volume.GetDisplayNode()
    display.SetAndObserveColorNodeID(_ensure_colour_table("rising").GetID())
    display.SetAutoWindowLevel(False)
    display.SetWindowLevelMinMax(0, max_value)
    display.SetThreshold(1e-6, 1e6)
    display.SetApplyThreshold(True)
    slicer.util.setSliceViewerLayers(foreground=volume, foregroundOpacity=1.0)
