"""Plans a resection in the ImplantCompletion module: the intact bone, and the markups on it."""

from dataclasses import replace
from pathlib import Path

import numpy as np
import slicer

from cranioshape.geometry.volume import Grid, Volume
from cranioshape.io.atomic import write_atomically
from cranioshape.io.landmarks import MARKUPS_SUFFIX
from cranioshape.reports.colours import BONE_RGB
from cranioshape.scene import display, nodes
from cranioshape.scene.implant_inputs import (
    collect_bone_inputs,
    get_bone_node,
    get_job_settings,
    get_region,
)
from cranioshape.scene.implant_stages import ImplantStages
from cranioshape.scene.nodes import Node
from cranioshape.scene.placement import start_placing
from cranioshape.schema import implant_requests as requests
from cranioshape.schema.errors import InputError, OutputError
from cranioshape.schema.implant_inputs import Box, ClosedCurve, CuttingPlanes
from cranioshape.schema.implant_state import BONE_STAGE, ESTIMATE_STAGE
from cranioshape.schema.requests import CreateDemoSkull

_REGION_NAMES = {"remove": "Resection", "second_plane": "Second plane", "fill": "Region to fill"}
_CURVE_TYPE, _PLANE_TYPE = "MarkupsClosedCurve", "MarkupsPlane"
_VIEW_DIRECTION_LPS, _SUPERIOR_LPS = np.array([0.6, -0.8, 0.5]), np.array([0.0, 0.0, 1.0])


def add_volume_node(name: str, volume: Volume) -> Node:
    """Add a mask as a label map, and a CT as a scalar volume."""
    is_mask = volume.array_kji.dtype == bool
    node_class = "vtkMRMLLabelMapVolumeNode" if is_mask else "vtkMRMLScalarVolumeNode"
    node = slicer.mrmlScene.AddNewNodeByClass(node_class, name)
    values_kji = volume.array_kji.view(np.uint8) if is_mask else volume.array_kji
    nodes.set_volume(node, Volume(values_kji, volume.ijk_to_mm))
    node.CreateDefaultDisplayNodes()
    return node


class PlanningLogic(ImplantStages):
    """Each action returns at once, and finishes when the worker is polled."""

    def load_demo(self) -> None:
        def on_result(skull: Volume) -> None:
            node = add_volume_node("Demo skull", skull)
            slicer.util.setSliceViewerLayers(label=node, fit=True)
            self.set_nodes("bone", [node])

        self.submit(CreateDemoSkull(), on_result)

    def _detach_nodes(self, *roles: str) -> None:
        """Hide and forget the nodes with `roles`. They stay in the scene, as they may be edited."""
        for role in roles:
            display.set_visible(self.get_node(role), False)
            self.set_nodes(role, [])

    def _add_segmentation(self, role: str, name: str, grid: Grid, location: Node | str) -> Node:
        node = self.ensure_node(role, "Segmentation", name, location)
        node.GetDisplayNode().SetVisibility3D(False)
        nodes.set_reference_grid(node, grid)
        return node

    def _add_intact_bone(self, bone_name: str, segmented: requests.SegmentedBone) -> None:
        self.remove_nodes("intact")
        self._detach_nodes("intact_mask")
        model = self.ensure_node("intact", "Model", "Bone (intact)", f"{bone_name} bone")
        nodes.set_mesh(model, segmented.surface, {})
        display.set_solid_colour(model, BONE_RGB)
        if segmented.mask:
            grid = segmented.input_grid
            segmentation = self._add_segmentation("intact_mask", "Segmented bone", grid, model)
            nodes.add_segment(segmentation, "Bone", segmented.mask, BONE_RGB)
        display.frame_mesh(segmented.surface, _VIEW_DIRECTION_LPS, _SUPERIOR_LPS)
        if not self.has_result(ESTIMATE_STAGE):
            self.results = replace(self.results, summary=segmented.message)

    def _place_region(self, role: str, node_type: str) -> None:
        """Show the bone before any removal, and start placing a new markup with `role` on it."""
        bone = get_bone_node(self)

        def place_markup() -> None:
            display.set_visible(self.get_node("context"), False)
            display.set_visible(bone if is_model else self.get_node("intact"), True)
            if (previous := self.get_node(role)) and previous.IsA("vtkMRMLMarkupsNode"):
                display.set_visible(previous, False)
            name = slicer.mrmlScene.GenerateUniqueName(_REGION_NAMES[role])
            markups = slicer.mrmlScene.AddNewNodeByClass(f"vtkMRML{node_type}Node", name)
            markups.CreateDefaultDisplayNodes()
            self.set_nodes(role, [markups])
            start_placing(markups)

        def on_result(segmented: requests.SegmentedBone) -> None:
            self._add_intact_bone(bone.GetName(), segmented)
            place_markup()

        is_model = bone.IsA("vtkMRMLModelNode")
        if is_model or self.is_current(BONE_STAGE):
            place_markup()
            return
        settings = replace(get_job_settings(self), guide=None)
        request = requests.SegmentBone(bone.GetName(), collect_bone_inputs(self), settings)
        self.submit_stage(BONE_STAGE, request, on_result)

    def place_curve(self, role: str) -> None:
        self._place_region(role, _CURVE_TYPE)

    def place_plane(self) -> None:
        """Place the first cutting plane, or the second if there is one already."""
        first = self.get_node("remove")
        has_plane = first and first.IsA(f"vtkMRML{_PLANE_TYPE}Node") and first.GetIsPlaneValid()
        if not has_plane:
            self._detach_nodes("second_plane")
        self._place_region("second_plane" if has_plane else "remove", _PLANE_TYPE)

    def save_region(self, role: str, path: Path) -> None:
        """Write the markups with `role` in world coordinates, for `--remove` or `--fill`."""
        from cranioshape.io.region_markups import write_markup_region  # slow to import

        region = get_region(self, role)
        if not isinstance(region, Box | ClosedCurve | CuttingPlanes):
            raise InputError("Only a curve, planes or a box can be saved as markups.")
        if not path.name.lower().endswith(MARKUPS_SUFFIX):
            path = path.with_name(path.name.removesuffix(".json") + MARKUPS_SUFFIX)
            # The user has agreed to replace the file that they named, and no other.
            if path.exists():
                raise OutputError(f"{path}: is in the way; choose another name")
        with write_atomically(path) as temporary_path:
            write_markup_region(temporary_path, region)
