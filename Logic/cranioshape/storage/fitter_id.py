"""Computes and serializes the identity of a fitter, which tells whether two fits correspond."""

from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np

from cranioshape.networks.weights import get_pretrained_path
from cranioshape.schema.errors import InputError
from cranioshape.shape_model.records import FitterId
from cranioshape.shape_model.study import Study
from cranioshape.storage.hashing import hash_values
from cranioshape.trace.fit import FITTER_VERSION
from cranioshape.trace.template import Template

# What CranioShape 0.4.0 shipped. Its files do not record this.
_HEAD_TEMPLATE_HASH_0_4_0 = "69abe34485676740f6dd90d6d83ccac9"
_WEIGHTS_HASHES_0_4_0 = {
    "locator": "dab54c717ba2f643dee44d36b2a15fb8",
    "trace_dgcnn": "b0106a3391447d898c5d16a1238da4b8",
    "trace_pointnet": "2c51cc6f50c236e5b98d639c310329f9",
    "trace_ptv3": "1d75ad30c98157f0543b5558666e72a4",
}


def _hash_template(template: Template) -> str:
    return hash_values(template.mesh_mm.vertices)


def _hash_weights(path: Path) -> str:
    """Hash the arrays of a safetensors file, without the header that holds its format number."""
    with suppress(OSError):  # loading the network reports the cause
        content = path.read_bytes()
        header_size = 8 + int.from_bytes(content[:8], "little")
        return hash_values(np.frombuffer(content[header_size:], np.uint8))
    return ""


def _list_weights(study: Study) -> list[Path | str]:
    """Return the networks that fit a scan: the paths of custom ones, and pretrained names."""
    if study.template.is_custom:
        return [study.custom_weights_path] if study.custom_weights_path else []
    return [study.custom_weights_path or f"trace_{study.backbone}", "locator"]


def compute_fitter_id(study: Study) -> FitterId:
    """Return the identity of the fits that this release makes for `study`."""
    paths = [w if isinstance(w, Path) else get_pretrained_path(w) for w in _list_weights(study)]
    weights_hash = hash_values(*map(_hash_weights, paths), *([] if study.refine else ["unrefined"]))
    return FitterId(FITTER_VERSION, _hash_template(study.template), weights_hash)


def infer_fitter_id_0_4_0(study: Study) -> FitterId:
    """Return the identity of the fits that CranioShape 0.4.0 made for `study`."""
    template = study.template
    template_hash = _hash_template(template) if template.is_custom else _HEAD_TEMPLATE_HASH_0_4_0
    hashes = [
        _hash_weights(weights) if isinstance(weights, Path) else _WEIGHTS_HASHES_0_4_0[weights]
        for weights in _list_weights(study)
    ]
    return FitterId(1, template_hash, hash_values(*hashes))


def require_unchanged_template(study: Study, directory: Path) -> None:
    """Raise `InputError` unless the model in `directory` was built on `study.template`."""
    if study.fitter_id and study.fitter_id.template_hash != _hash_template(study.template):
        raise InputError(
            f"{directory}: its template has changed since its scans were fitted; "
            "give all the scans to `cranioshape model` again"
        )


def serialize_fitter_id(fitter_id: FitterId) -> dict[str, Any]:
    return {
        "fitter_version": fitter_id.version,
        "template_hash": fitter_id.template_hash,
        "weights_hash": fitter_id.weights_hash,
    }


def deserialize_fitter_id(stored: Mapping[str, Any]) -> FitterId:
    return FitterId(
        version=int(stored["fitter_version"]),
        template_hash=str(stored["template_hash"]),
        weights_hash=str(stored["weights_hash"]),
    )
