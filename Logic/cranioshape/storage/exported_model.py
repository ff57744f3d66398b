"""The serializer of an exported model: model.npz without subjects, norms.npz and export.json."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

from cranioshape.io.files import wrap_read_errors
from cranioshape.schema.errors import prefix_input_errors
from cranioshape.schema.settings import Analysis
from cranioshape.shape_model.classifier import Classifier
from cranioshape.shape_model.covariance import PatchCovariance
from cranioshape.shape_model.deidentification import ExportedModel
from cranioshape.shape_model.departure import DepartureNorm
from cranioshape.shape_model.discriminant import Discriminant
from cranioshape.shape_model.norms import Norm, ScanKind
from cranioshape.shape_model.study import Study
from cranioshape.storage.fitter_id import deserialize_fitter_id, serialize_fitter_id
from cranioshape.storage.model_file import MODEL_FILE, read_model_file, write_model_file
from cranioshape.storage.template_files import read_stored_template, write_stored_template
from cranioshape.storage.versions import require_supported_format
from cranioshape.trace.head_template import load_head_template
from cranioshape.trace.template import Region

FORMAT_VERSION = 1
EXPORT_FILE, NORMS_FILE = "export.json", "norms.npz"

type _Arrays = Mapping[str, Any]


def is_exported_model(directory: Path) -> bool:
    return (directory / EXPORT_FILE).is_file()


def _serialize_shared(covariance: PatchCovariance, departures: DepartureNorm | None) -> _Arrays:
    assert departures and not departures.held_out, "only a de-identified norm is exported"
    return {
        "factors_mm": covariance.factors_mm,
        "band_stds_mm": covariance.band_stds_mm,
        "size_std": covariance.size_std,
        "score_stds": departures.score_stds,
        "log_mean": departures.log_mean,
        "log_std": departures.log_std,
        "people": departures.subject_count,
    }


def _deserialize_covariance(arrays: _Arrays) -> PatchCovariance:
    return PatchCovariance(arrays["factors_mm"], arrays["band_stds_mm"], float(arrays["size_std"]))


def _deserialize_departures(arrays: _Arrays) -> DepartureNorm:
    log_mean, log_std = float(arrays["log_mean"]), float(arrays["log_std"])
    return DepartureNorm(arrays["score_stds"], log_mean, log_std, int(arrays["people"]))


def _serialize_norm(norm: Norm) -> _Arrays:
    return {
        "by_age": norm.by_age,
        "by_sex": norm.by_sex,
        "age_range_days": norm.age_range_days,
        "coefficients_mm": norm.coefficients_mm.astype(np.float32),
        "inverse_gram": norm.inverse_gram,
        "variances_mm2": norm.variances_mm2.astype(np.float32),
        **_serialize_shared(norm.covariance, norm.departures),
    }


def _deserialize_norm(arrays: _Arrays) -> Norm:
    return Norm(
        subject_count=int(arrays["people"]),
        by_age=bool(arrays["by_age"]),
        by_sex=bool(arrays["by_sex"]),
        age_range_days=tuple(arrays["age_range_days"]),
        coefficients_mm=arrays["coefficients_mm"],
        inverse_gram=arrays["inverse_gram"],
        variances_mm2=arrays["variances_mm2"],
        covariance=_deserialize_covariance(arrays),
        departures=_deserialize_departures(arrays),
    )


def _serialize_classifier(classifier: Classifier) -> _Arrays:
    discriminant = classifier.discriminant
    return {
        "labels": classifier.labels,
        "means_mm": discriminant.means_mm,
        "age_slopes_mm": discriminant.age_slopes_mm,
        "mirrored_fractions": discriminant.mirrored_fractions,
        "baseline_stds_mm": discriminant.baseline_stds_mm,
        "patch_mask": classifier.patch_mask,
        "by_age": classifier.by_age,
        "age_range_days": classifier.age_range_days,
        "sharpness": classifier.sharpness,
        "projection_means": classifier.baseline_means,
        "projection_stds": classifier.baseline_stds,
        "max_baseline_departure": classifier.max_baseline_departure,
        "confusion": classifier.confusion,
        **_serialize_shared(discriminant.covariance, classifier.departures),
    }


def _deserialize_classifier(arrays: _Arrays) -> Classifier:
    return Classifier(
        labels=tuple(arrays["labels"].tolist()),
        discriminant=Discriminant(
            means_mm=arrays["means_mm"],
            age_slopes_mm=arrays["age_slopes_mm"],
            mirrored_fractions=arrays["mirrored_fractions"],
            covariance=_deserialize_covariance(arrays),
            baseline_stds_mm=arrays["baseline_stds_mm"],
        ),
        patch_mask=arrays["patch_mask"],
        by_age=bool(arrays["by_age"]),
        age_range_days=tuple(arrays["age_range_days"]),
        sharpness=float(arrays["sharpness"]),
        baseline_means=arrays["projection_means"],
        baseline_stds=arrays["projection_stds"],
        departures=_deserialize_departures(arrays),
        max_baseline_departure=float(arrays["max_baseline_departure"]),
        confusion=arrays["confusion"],
    )


def write_exported_model(directory: Path, study: Study, exported: ExportedModel) -> None:
    assert study.fitter_id and not study.custom_weights_path, "an export has fits and no weights"
    write_model_file(directory / MODEL_FILE, exported.model)
    entries = [("norm", kind, _serialize_norm(each)) for kind, each in exported.norms.items()]
    entries += [
        ("classifier", k, _serialize_classifier(c)) for k, c in exported.classifiers.items()
    ]
    arrays = {
        f"{role}.{kind.has_age:d}.{kind.has_sex:d}.{kind.region}.{key}": values
        for role, kind, serialized in entries
        for key, values in serialized.items()
    }
    np.savez_compressed(directory / NORMS_FILE, **arrays)
    if study.template.is_custom:
        write_stored_template(directory, study.template)
    stored = {
        "format_version": FORMAT_VERSION,
        **serialize_fitter_id(study.fitter_id),
        "own_template": study.template.is_custom,
        "backbone": study.backbone,
        "refine": study.refine,
        "region": study.analysis.region,
        "keep_size": study.analysis.keep_size,
        "mirror": study.analysis.mirror,
        "unit": study.analysis.unit,
    }
    (directory / EXPORT_FILE).write_text(json.dumps(stored, indent=1) + "\n")


def _read_study(directory: Path) -> Study:
    path = directory / EXPORT_FILE
    with prefix_input_errors(path), wrap_read_errors(path, "exported model", (".json",)):
        stored = json.loads(path.read_bytes())
        require_supported_format(stored["format_version"], FORMAT_VERSION)
        is_custom = stored["own_template"]
        return Study(
            template=read_stored_template(directory) if is_custom else load_head_template(),
            backbone=stored["backbone"],
            analysis=Analysis(
                region=stored["region"],
                keep_size=stored["keep_size"],
                mirror=stored["mirror"],
                unit=stored["unit"],
            ),
            fitter_id=deserialize_fitter_id(stored),
            refine=stored["refine"],
        )


def read_exported_model(directory: Path) -> tuple[Study, ExportedModel]:
    study, model, path = _read_study(directory), read_model_file(directory), directory / NORMS_FILE
    entries: dict[str, dict[ScanKind, dict[str, np.ndarray]]] = {"norm": {}, "classifier": {}}
    with (
        prefix_input_errors(path),
        wrap_read_errors(path, "norms", (".npz",)),
        np.load(path) as arrays,
    ):
        for name, values in arrays.items():
            role, has_age, has_sex, region, key = name.split(".")
            kind = ScanKind(has_age == "1", has_sex == "1", Region(region))
            entries[role].setdefault(kind, {})[key] = values
        norms = {kind: _deserialize_norm(each) for kind, each in entries["norm"].items()}
        classifiers = {k: _deserialize_classifier(c) for k, c in entries["classifier"].items()}
    return study, ExportedModel(model, norms, classifiers)
