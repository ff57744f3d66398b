"""Everything that new scans are scored against: a model's own subjects, or an export of them."""

from dataclasses import dataclass
from typing import Protocol

import numpy as np

from cranioshape.shape_model.classifier import Classifier
from cranioshape.shape_model.classifier_training import ClassifierTrainer, LabelledScans
from cranioshape.shape_model.norms import Norm, NormEstimator, ScanKind
from cranioshape.shape_model.patches import PatchSpace
from cranioshape.shape_model.pca import PcaModel
from cranioshape.shape_model.study import Study


class NormSource(Protocol):
    def get_norm(self, kind: ScanKind) -> Norm: ...

    def has_scan(self, outwards_mm: np.ndarray) -> bool: ...


class ClassifierSource(Protocol):
    def get_classifier(self, kind: ScanKind) -> Classifier | None: ...


@dataclass(frozen=True)
class Reference:
    study: Study
    model: PcaModel
    space: PatchSpace
    norms: NormSource
    classifiers: ClassifierSource | None = None


def create_patch_space(study: Study, model: PcaModel) -> PatchSpace:
    return PatchSpace(study.patches, model.mean_shape_mm, study.analysis.keep_size)


def create_reference(
    study: Study, model: PcaModel, labelled_scans: LabelledScans | None = None
) -> Reference:
    space, masks = create_patch_space(study, model), study.region_masks
    classifiers = ClassifierTrainer(labelled_scans, space, masks) if labelled_scans else None
    return Reference(study, model, space, NormEstimator(model, space, masks), classifiers)
