"""The stored keys of the TRACE module's settings and results."""

from collections.abc import Sequence
from typing import Any

from cranioshape.schema.flags import Usage
from cranioshape.schema.shape_requests import SubjectSummary, TrendSummary
from cranioshape.schema.trace_state import TraceResults, TraceSettings
from cranioshape.storage.scene_parameters import Parameter, ParameterSerializer


def _serialize_subjects(subjects: Sequence[SubjectSummary]) -> list[dict[str, Any]]:
    return [
        {
            "name": subject.name,
            "used": subject.usage.value,
            "reason": subject.reason,
            "fit_error_mm": "" if subject.fit_error_mm is None else str(subject.fit_error_mm),
            "is_flagged": subject.is_flagged,
            "review": list(subject.review),
            "file": subject.scan_path,
        }
        for subject in subjects
    ]


def _deserialize_subjects(entries: list[dict[str, Any]]) -> tuple[SubjectSummary, ...]:
    return tuple(
        SubjectSummary(
            name=entry["name"],
            usage=Usage(entry["used"]),
            reason=entry["reason"],
            fit_error_mm=float(entry["fit_error_mm"]) if entry["fit_error_mm"] else None,
            is_flagged=entry["is_flagged"],
            review=tuple(entry.get("review", ())),
            scan_path=entry.get("file", ""),
        )
        for entry in entries
    )


def _serialize_trends(trends: Sequence[TrendSummary]) -> list[dict[str, Any]]:
    return [
        {"predictor": t.predictor, "values": [t.minimum, t.mean, t.maximum], "caption": t.caption}
        for t in trends
    ]


def _deserialize_trends(entries: list[dict[str, Any]]) -> tuple[TrendSummary, ...]:
    trends = []
    for entry in entries:
        minimum, mean, maximum = entry["values"]
        trends.append(TrendSummary(entry["predictor"], minimum, mean, maximum, entry["caption"]))
    return tuple(trends)


SETTINGS_SERIALIZER = ParameterSerializer(
    TraceSettings,
    [
        Parameter("device", "device"),
        Parameter("scans_folder", "scans_directory"),
        Parameter("covariates", "covariates"),
        Parameter("encoding", "encoding"),
        Parameter("column_roles", "column_roles", list, lambda pairs: tuple(map(tuple, pairs))),
        Parameter("results_folder", "output_directory"),
        Parameter("backbone", "backbone"),
        Parameter("weights", "weights"),
        Parameter("adapt_steps", "adapt_steps"),
        Parameter("refine", "refine"),
        Parameter("exclude", "exclude", list, tuple),
        Parameter("region", "region"),
        Parameter("keep_size", "keep_size"),
        Parameter("reference", "reference"),
        Parameter("compare", "compare"),
        Parameter("predictors", "predictors"),
        Parameter("adjust", "adjust"),
        Parameter("unit", "unit"),
        Parameter("mirror", "mirror"),
        Parameter("faces", "faces"),
        Parameter("names", "names"),
        Parameter("new_scan", "new_scan"),
        Parameter("earlier_scan", "earlier_scan"),
        Parameter("age_months", "age_months"),
        Parameter("earlier_age_months", "earlier_age_months"),
        Parameter("align_on", "align_on"),
        Parameter("reference_model", "reference_model"),
        Parameter("sex", "sex"),
        Parameter("side", "side"),
        Parameter("mode_1", "mode_1"),
        Parameter("mode_2", "mode_2"),
        Parameter("mode_3", "mode_3"),
        Parameter("mode_4", "mode_4"),
        Parameter("mode_5", "mode_5"),
        Parameter("mode_6", "mode_6"),
        Parameter("base_shape", "base_shape"),
        Parameter("predictor_value", "predictor_value"),
        Parameter("shape_map", "shape_map"),
        Parameter("selected_mode", "selected_mode"),
        Parameter("side_by_side", "side_by_side"),
        Parameter("arrows", "arrows"),
        Parameter("view_direction", "view_direction"),
        Parameter("plot_x_mode", "plot_x_mode"),
        Parameter("plot_y_mode", "plot_y_mode"),
        Parameter("subject_map", "subject_map"),
        Parameter("fit_stage", "fit_stage"),
        Parameter("control_points", "control_points"),
        Parameter("texture", "texture"),
    ],
)
RESULTS_SERIALIZER = ParameterSerializer(
    TraceResults,
    [
        Parameter("folder", "model_directory"),
        Parameter("revision", "revision"),
        Parameter("is_opened", "is_read_only"),
        Parameter("built_from", "source_id"),
        Parameter("has_only_selected_scans", "has_only_selected_scans"),
        Parameter("summary", "summary"),
        Parameter("subjects", "subjects", _serialize_subjects, _deserialize_subjects),
        Parameter("shares", "explained_variance_ratios", list, tuple),
        Parameter("differences", "difference_labels", list, tuple),
        Parameter("comparison_captions", "comparison_captions"),
        Parameter("group_labels", "group_labels", list, tuple),
        Parameter("trends", "trends", _serialize_trends, _deserialize_trends),
        Parameter("landmark_indices", "landmark_indices"),
        Parameter("subject", "selected_subject"),
        Parameter("caption", "caption"),
        Parameter("scan_path", "scan_path"),
        Parameter("review", "review", list, tuple),
        Parameter("corrections", "corrections"),
        Parameter("scan_stage", "scan_stage"),
        Parameter("score_report", "score_report"),
        Parameter("scored_scan_hash", "scored_scan_hash"),
        Parameter("score_review", "score_review", list, tuple),
        Parameter("score_corrections", "score_corrections"),
        Parameter("fitted_landmarks", "fitted_landmarks"),
        Parameter("placed_landmarks", "initial_landmarks"),
    ],
)
