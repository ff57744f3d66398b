"""Segments a CT in the ImplantCompletion module, for corrections and for anatomical models."""

from collections.abc import Callable
from dataclasses import replace
from pathlib import Path

from cranioshape.geometry.volume import Volume
from cranioshape.reports.colours import SEGMENT_RGBS
from cranioshape.scene import implant_views as views
from cranioshape.scene import nodes
from cranioshape.scene.implant_inputs import (
    get_bone_node,
    get_segment_names,
    is_ct_node,
    list_input_paths,
)
from cranioshape.scene.implant_planning import PlanningLogic
from cranioshape.scene.implant_summaries import describe_failed_checks
from cranioshape.schema import implant_requests as requests
from cranioshape.schema.errors import InputError
from cranioshape.schema.segment_settings import (
    MANDIBLE_SEGMENT,
    SEGMENTS,
    SKIN_SEGMENT,
    SegmentSettings,
)

type FailedChecksCallback = Callable[[tuple[str, ...]], None]


class SegmentationLogic(PlanningLogic):
    def _collect_ct_arguments(self) -> tuple[str, Volume, SegmentSettings]:
        node, settings = get_bone_node(self), self.settings
        ct = nodes.get_world_geometry(node, "") if is_ct_node(node) else None
        if not isinstance(ct, Volume):
            raise InputError(f"{node.GetName()}: is no CT")
        threshold_hu = settings.threshold_hu or None
        return node.GetName(), ct, SegmentSettings(threshold_hu, names=settings.names)

    def segment_ct(self, on_result: FailedChecksCallback = lambda _: None) -> None:
        """Add the CT's segments, and select the bone among them as the corrected one."""
        request = requests.SegmentHead(*self._collect_ct_arguments())
        ct_node = get_bone_node(self)

        def add_segments(head: requests.HeadSegments) -> None:
            self._detach_nodes("corrected")
            name = f"{request.ct_name} segments"
            node = self._add_segmentation("corrected", name, head.input_grid, name)
            segment_ids = {
                name: nodes.add_segment(node, name, mask, SEGMENT_RGBS[name])
                for name, mask in head.masks.items()
            }
            if SKIN_SEGMENT in segment_ids:  # it would tint the whole head
                node.GetDisplayNode().SetSegmentVisibility2DFill(segment_ids[SKIN_SEGMENT], False)
            is_mandible = self.settings.anatomy == "mandible"
            segment_id = segment_ids.get(MANDIBLE_SEGMENT, "") if is_mandible else ""
            self.settings = replace(self.settings, corrected_segment=segment_id)
            first_mask = next(iter(head.masks.values()))
            views.centre_slice_views(ct_node, first_mask.grid.corners_mm.mean(0))
            on_result(describe_failed_checks(head.check_results))

        self.submit(request, add_segments)

    def _collect_corrected_masks(self) -> dict[str, Volume]:
        if (node := self.get_node("corrected")) is None:
            return {}
        masks = {
            name: mask
            for segment_id, name in get_segment_names(self, "corrected").items()
            if name in SEGMENTS
            and isinstance(mask := nodes.get_world_geometry(node, segment_id), Volume)
        }
        if not masks:
            raise InputError(f"{node.GetName()}: has no segment named {', '.join(SEGMENTS)}")
        return masks

    def export_models(self, output_directory: Path, on_result: FailedChecksCallback) -> None:
        """Write what `cranioshape segment` would, with the corrected segments."""
        request = requests.ExportModels(
            *self._collect_ct_arguments(),
            self._collect_corrected_masks(),
            output_directory,
            list_input_paths(self),
        )
        self.submit(request, lambda results: on_result(describe_failed_checks(results)))
