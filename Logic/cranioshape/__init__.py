"""Statistical shape models from raw head scans, and sampled cranial implants.

>>> import cranioshape
>>> cranioshape.build_shape_model(["scans"], "model").reports  # doctest: +SKIP
>>> cranioshape.make_implants(["skull.nrrd"], "implants").problems  # doctest: +SKIP
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from cranioshape.runtime.environment import set_library_environment

if TYPE_CHECKING:
    from cranioshape.jobs.export import export_shape_model
    from cranioshape.jobs.implant import make_implants
    from cranioshape.jobs.measure import measure_scans
    from cranioshape.jobs.model import build_shape_model
    from cranioshape.jobs.rebuild import rebuild_shape_model
    from cranioshape.jobs.score import score_scans
    from cranioshape.jobs.segment import segment_scans
    from cranioshape.schema.errors import InputError, OutputError, WeightsError
    from cranioshape.schema.guide_settings import GuideSettings
    from cranioshape.schema.settings import Analysis, Design
    from cranioshape.storage.model_file import ShapeModel

__version__ = "0.4.0"
__all__ = [
    "Analysis",
    "Design",
    "GuideSettings",
    "InputError",
    "OutputError",
    "ShapeModel",
    "WeightsError",
    "build_shape_model",
    "export_shape_model",
    "make_implants",
    "measure_scans",
    "rebuild_shape_model",
    "score_scans",
    "segment_scans",
]

# Loaded on first use, because torch takes seconds to import.
_MODULE_NAMES = {
    "Analysis": "schema.settings",
    "Design": "schema.settings",
    "GuideSettings": "schema.guide_settings",
    "InputError": "schema.errors",
    "OutputError": "schema.errors",
    "WeightsError": "schema.errors",
    "rebuild_shape_model": "jobs.rebuild",
    "measure_scans": "jobs.measure",
    "score_scans": "jobs.score",
    "ShapeModel": "storage.model_file",
    "build_shape_model": "jobs.model",
    "export_shape_model": "jobs.export",
    "make_implants": "jobs.implant",
    "segment_scans": "jobs.segment",
}


def __getattr__(name: str) -> Any:
    if name not in _MODULE_NAMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    set_library_environment()
    return getattr(import_module(f"{__name__}.{_MODULE_NAMES[name]}"), name)
