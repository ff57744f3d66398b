"""The Slicer module's requests for the segments and the anatomical models of a CT."""

from cranioshape.jobs.segment import segment_into_directory
from cranioshape.runtime.progress import track_progress
from cranioshape.schema import implant_requests as requests
from cranioshape.schema.checks import CheckResult
from cranioshape.schema.errors import prefix_input_errors
from cranioshape.segmentation.head import segment_head


def create_segments(request: requests.SegmentHead) -> requests.HeadSegments:
    with prefix_input_errors(request.ct_name), track_progress("Segmenting", 1, "CT"):
        head = segment_head(
            request.ct, request.settings.threshold_hu, request.settings.close_orbits
        )
    masks = {name: mask.crop_to_foreground() for name, mask in head.masks.items()}
    return requests.HeadSegments(masks, head.ct.grid, head.notes, head.check_results)


def export_models(request: requests.ExportModels) -> list[CheckResult]:
    with prefix_input_errors(request.ct_name), track_progress("Writing models", 1, "CT"):
        return segment_into_directory(
            request.ct,
            request.output_directory,
            request.settings,
            request.input_paths,
            request.corrected_masks,
        )
