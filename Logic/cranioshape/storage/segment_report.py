"""The serializer of a segmentation's report.json. Keys may be added; existing ones never change."""

from collections.abc import Mapping
from datetime import date

import numpy as np

import cranioshape
from cranioshape.schema.segment_settings import SegmentSettings, format_model_file_name
from cranioshape.segmentation.head import HeadSegmentation
from cranioshape.storage.report_document import (
    Document,
    round_all,
    serialize_bone_change,
    serialize_check_result,
)

FORMAT_VERSION = 1


def _serialize_model(head: HeadSegmentation, segment_name: str) -> Document:
    model = head.models[segment_name]
    return {
        "segment": segment_name,
        "file": format_model_file_name(segment_name),
        "volume_mm3": round(model.mesh.volume),
        "extent_lps_mm": round_all(tuple(np.ptp(model.mesh.vertices, axis=0)), 1),
        "triangle_count": len(model.mesh.triangles),
        "piece_count": model.piece_count,
        "dropped_mm3": round(model.dropped_mm3),
        "filled_mm3": round(model.filled_mm3),
        "bone_changes": list(map(serialize_bone_change, head.changes.get(segment_name, ()))),
    }


def serialize_segmentation(
    head: HeadSegmentation,
    name: str,
    code: str,
    settings: SegmentSettings,
    checksums: Mapping[str, str],
) -> Document:
    return {
        "format_version": FORMAT_VERSION,
        "name": name,
        "code": code,
        "date": date.today().isoformat(),
        "spacing_mm": round_all(tuple(head.spacing_kji_mm[::-1]), 2),
        "segments": list(head.masks),
        "models": [_serialize_model(head, segment_name) for segment_name in head.models],
        "notes": [note.message for note in head.notes],
        "checks": list(map(serialize_check_result, head.check_results)),
        "settings": {
            "threshold_hu": settings.threshold_hu,
            "close_orbits": settings.close_orbits,
            "names": settings.names,
        },
        "versions": {"cranioshape": cranioshape.__version__},
        "sha256": dict(checksums),
    }
