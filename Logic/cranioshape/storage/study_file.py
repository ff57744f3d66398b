"""The serializer of study.json, with the template and the weights that it refers to."""

import json
import shutil
from collections.abc import Iterable, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

from cranioshape.io.files import wrap_read_errors
from cranioshape.schema.errors import prefix_input_errors
from cranioshape.schema.settings import Analysis
from cranioshape.schema.table_format import TableFormat
from cranioshape.shape_model.study import Study
from cranioshape.storage.fitter_id import (
    deserialize_fitter_id,
    infer_fitter_id_0_4_0,
    serialize_fitter_id,
)
from cranioshape.storage.notes import deserialize_note, migrate_note, serialize_note
from cranioshape.storage.template_files import read_stored_template, write_stored_template
from cranioshape.storage.versions import require_supported_format
from cranioshape.trace.head_template import load_head_template

FORMAT_VERSION = 2
STUDY_FILE = "study.json"


def _serialize_analysis(analysis: Analysis) -> dict[str, Any]:
    return {
        "exclude": list(analysis.exclude),
        "region": analysis.region,
        "keep_size": analysis.keep_size,
        "reference": analysis.reference,
        "compare": analysis.compare,
        "unit": analysis.unit,
        "mirror": analysis.mirror,
        "faces": analysis.faces,
        "names": analysis.names,
        "landmarks": dict(analysis.landmarks),
        "predictors": list(analysis.predictors),
        "adjust": list(analysis.adjust),
    }


def _deserialize_analysis(stored: Mapping[str, Any]) -> Analysis:
    return Analysis(
        exclude=tuple(stored["exclude"]),
        region=stored["region"],
        keep_size=stored["keep_size"],
        reference=stored["reference"],
        compare=stored["compare"],
        unit=stored["unit"],
        mirror=stored["mirror"],
        faces=stored["faces"],
        names=stored.get("names", False),
        landmarks=tuple(stored.get("landmarks", {}).items()),
        predictors=tuple(stored.get("predictors", ())),
        adjust=tuple(stored.get("adjust", ())),
    )


def write_study(directory: Path, study: Study, subject_names: Iterable[str]) -> None:
    assert study.fitter_id, "only a study with fits is stored"
    if study.template.is_custom:
        write_stored_template(directory, study.template)
    if weights_path := study.custom_weights_path:
        shutil.copyfile(weights_path, directory / weights_path.name)
    stored = {
        "format_version": FORMAT_VERSION,
        **serialize_fitter_id(study.fitter_id),
        "subjects": list(subject_names),
        "own_template": study.template.is_custom,
        "backbone": study.backbone,
        "refine": study.refine,
        "adapted": weights_path.name if weights_path else None,
        "analysis": _serialize_analysis(study.analysis),
        "covariates": study.covariates,
        "column_roles": dict(study.table_format.column_roles),
        "encoding": study.table_format.encoding,
        "notes": list(map(serialize_note, study.notes)),
    }
    (directory / STUDY_FILE).write_text(json.dumps(stored, indent=1) + "\n")


def read_study_file(directory: Path) -> tuple[Study, list[str]]:
    """Return the study, and the names of its subjects."""
    path = directory / STUDY_FILE
    with prefix_input_errors(path), wrap_read_errors(path, "study", (".json",)):
        stored = json.loads(path.read_bytes())
        require_supported_format(stored["format_version"], FORMAT_VERSION)
        is_custom, weights_name = stored["own_template"], stored["adapted"]
        study = Study(
            template=read_stored_template(directory) if is_custom else load_head_template(),
            backbone=stored["backbone"],
            analysis=_deserialize_analysis(stored["analysis"]),
            custom_weights_path=directory / Path(weights_name).name if weights_name else None,
            covariates=stored["covariates"],
            table_format=TableFormat.from_keywords(
                stored.get("column_roles"), stored.get("encoding")
            ),
            refine=stored.get("refine", True),
        )
        if stored["format_version"] == 1:
            notes, fitter_id = map(migrate_note, stored["notes"]), infer_fitter_id_0_4_0(study)
        else:
            notes, fitter_id = map(deserialize_note, stored["notes"]), deserialize_fitter_id(stored)
        return replace(study, notes=tuple(notes), fitter_id=fitter_id), stored["subjects"]
