"""The serializer of model.npz."""

from pathlib import Path

import numpy as np

from cranioshape.covariates.schema import strip_leading_zeros
from cranioshape.io.files import AnyPath, wrap_read_errors
from cranioshape.schema.errors import prefix_input_errors
from cranioshape.shape_model.pca import PcaModel
from cranioshape.storage.versions import require_supported_format

FORMAT_VERSION = 2
MODEL_FILE = "model.npz"


class ShapeModel(PcaModel):
    """The arrays of a model.npz."""

    @classmethod
    def load(cls, path: AnyPath) -> "ShapeModel":
        """Raise `InputError` if `path` is missing, damaged or of a newer format."""
        with wrap_read_errors(Path(path), "shape model", (".npz",)), np.load(path) as arrays:
            require_supported_format(int(arrays["format_version"]), FORMAT_VERSION)
            return cls(
                mean_mm=arrays["mean_mm"],
                triangles=arrays["triangles"],
                modes=arrays["modes"],
                std_mm=arrays["std_mm"],
                names=arrays["names"],
                scores=arrays["scores"],
                # 0.4.0 kept leading zeros.
                children=np.array([strip_leading_zeros(each) for each in arrays["children"]]),
                ages_days=arrays["ages_days"],
                sexes=arrays["sexes"],
            )


def get_model_directory(path: AnyPath) -> Path:
    """Return the directory that `path` names, or whose model.npz it names."""
    path = Path(path)
    return path.parent if path.name == MODEL_FILE else path


def read_model_file(directory: Path) -> ShapeModel:
    with prefix_input_errors(directory / MODEL_FILE):
        return ShapeModel.load(directory / MODEL_FILE)


def write_model_file(path: Path, model: PcaModel) -> None:
    np.savez(
        path,
        format_version=FORMAT_VERSION,
        mean_mm=model.mean_mm,
        triangles=model.triangles,
        modes=model.modes,
        std_mm=model.std_mm,
        names=model.names,
        scores=model.scores,
        children=model.children,
        ages_days=model.ages_days,
        sexes=model.sexes,
    )
