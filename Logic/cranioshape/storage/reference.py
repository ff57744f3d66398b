"""Reads what `score` needs, from a model's directory or from an export of it."""

from pathlib import Path

from cranioshape.shape_model.reference import Reference, create_patch_space, create_reference
from cranioshape.storage.exported_model import NORMS_FILE, is_exported_model, read_exported_model
from cranioshape.storage.fitter_id import compute_fitter_id, require_unchanged_template
from cranioshape.storage.hashing import hash_file, hash_values
from cranioshape.storage.labelled_scans import CLASSIFIER_FILE, read_labelled_scans
from cranioshape.storage.model_directory import read_study
from cranioshape.storage.model_file import read_model_file
from cranioshape.storage.staging import recover_transaction


def read_reference(directory: Path) -> Reference:
    recover_transaction(directory)
    if not is_exported_model(directory):
        study = read_study(directory)
        require_unchanged_template(study, directory)
        return create_reference(study, read_model_file(directory), read_labelled_scans(directory))
    study, exported = read_exported_model(directory)
    require_unchanged_template(study, directory)
    space = create_patch_space(study, exported.model)
    return Reference(
        study, exported.model, space, exported, exported if exported.classifiers else None
    )


def hash_reference(directory: Path, reference: Reference) -> str:
    """Hash everything that a score depends on, apart from the scan and its covariates."""
    study, model = reference.study, reference.model
    settings = f"{compute_fitter_id(study).key} {study.analysis.keep_size} {study.analysis.mirror}"
    arrays = (model.mean_mm, model.modes, model.std_mm, model.scores)
    file_hashes = [hash_file(directory / name) for name in (CLASSIFIER_FILE, NORMS_FILE)]
    return hash_values(
        settings, *arrays, model.children, model.ages_days, model.sexes, *file_hashes
    )
