"""The serializer of classifier.npz, which holds the scans that a model's classifier learns from."""

from pathlib import Path

import numpy as np

from cranioshape.io.files import wrap_read_errors
from cranioshape.schema.errors import prefix_input_errors
from cranioshape.shape_model.classifier_training import LabelledScans
from cranioshape.storage.versions import require_supported_format

FORMAT_VERSION = 1
CLASSIFIER_FILE = "classifier.npz"


def write_labelled_scans(directory: Path, scans: LabelledScans) -> None:
    np.savez(
        directory / CLASSIFIER_FILE,
        format_version=FORMAT_VERSION,
        labels=scans.labels,
        patch_mask=scans.patch_mask,
        names=scans.names,
        offsets_mm=scans.offsets_mm,
        group_indices=scans.group_indices,
        children=scans.subject_ids,
        ages_days=scans.ages_days,
        has_side=scans.has_side,
    )


def read_labelled_scans(directory: Path) -> LabelledScans | None:
    """Return None if the model has no classifier."""
    if not (path := directory / CLASSIFIER_FILE).exists():
        return None
    with (
        prefix_input_errors(path),
        wrap_read_errors(path, "classifier", (".npz",)),
        np.load(path) as arrays,
    ):
        require_supported_format(int(arrays["format_version"]), FORMAT_VERSION)
        return LabelledScans(
            labels=tuple(arrays["labels"].tolist()),
            patch_mask=arrays["patch_mask"],
            names=arrays["names"],
            offsets_mm=arrays["offsets_mm"],
            group_indices=arrays["group_indices"],
            subject_ids=arrays["children"],
            ages_days=arrays["ages_days"],
            has_side=arrays["has_side"],
        )
