"""Starts and stops Slicer's mouse mode for placing markups."""

import slicer

from cranioshape.scene.nodes import Node


def _get_interaction_node() -> Node:
    return slicer.mrmlScene.GetNodeByID("vtkMRMLInteractionNodeSingleton")


def start_placing(markups: Node) -> None:
    """Let clicks in the views add points to `markups`."""
    selection = slicer.mrmlScene.GetNodeByID("vtkMRMLSelectionNodeSingleton")
    selection.SetReferenceActivePlaceNodeClassName(markups.GetClassName())
    selection.SetActivePlaceNodeID(markups.GetID())
    if markups.IsA("vtkMRMLMarkupsFiducialNode"):
        _get_interaction_node().SwitchToPersistentPlaceMode()
    else:  # persistence would start another curve or plane after this one
        _get_interaction_node().SwitchToSinglePlaceMode()


def stop_placing() -> None:
    _get_interaction_node().SwitchToViewTransformMode()
