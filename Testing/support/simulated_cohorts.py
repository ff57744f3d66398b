"""Cohorts of exact fits: smooth random heads of any age, with or without a local deformity."""

from pathlib import Path

import numpy as np

from cranioshape import Analysis
from cranioshape.covariates.schema import parse_covariates
from cranioshape.geometry.mesh import Mesh
from cranioshape.shape_model.cohort_analysis import analyze_cohort, resolve_groups
from cranioshape.shape_model.records import ScanRecord
from cranioshape.shape_model.scan_analysis import FitSummary, ScanAnalysis, ScanUnit
from cranioshape.shape_model.study import Study
from cranioshape.trace.fit import Fit
from cranioshape.trace.head_template import load_head_template
from cranioshape.trace.vertex_states import VertexState

TEMPLATE = load_head_template()
VERTICES_MM = TEMPLATE.mesh_mm.vertices
# The centre, the width and the height of a bump, in mm.
DEFORMITIES = {
    "control": ((0, 0, 0), 1, 0),
    "ridge": ((0, -75, 40), 14, 5),
    "left": ((45, -55, 35), 18, -7),
    "right": ((-45, -55, 35), 18, -7),
    "occipital": ((30, 70, 30), 12, 7),
}


def get_deformity_weights(name):
    centre_mm, width_mm, _ = DEFORMITIES[name]
    return np.exp(-((VERTICES_MM - centre_mm) ** 2).sum(1) / (2 * width_mm**2))


def sample_head_mm(rng, deformity="control", severity=1.0, age_months=6.0):
    """Size and proportions vary by far more than any deformity's root mean square."""
    waves = np.sin(VERTICES_MM @ rng.normal(0, 0.02, (3, 12)) + rng.uniform(0, 7, 12)).sum(1)
    bump_mm = severity * DEFORMITIES[deformity][2] * get_deformity_weights(deformity)
    head_mm = VERTICES_MM + (0.4 * waves + bump_mm)[:, None] * TEMPLATE.mesh_mm.vertex_normals
    return head_mm * (0.65 + 0.11 * np.log(age_months + 2) + rng.normal(0, 0.025, 3))


def create_fit(vertices_mm, missing=False):
    states = np.zeros(len(vertices_mm), np.uint8)
    states[missing] = VertexState.MISSING
    return Fit(vertices_mm, np.eye(4), np.zeros(len(states)), None, states, np.empty((0, 0, 3)))


def create_analysis(name, covariates, partial_region=None):
    """Return the analysis of a usable scan, without the measures, which take most of its time."""
    is_mirrored = covariates.side == "right"
    summary = FitSummary(ScanUnit(1.0), 0, 1, 0, 0, np.nan, is_mirrored, {}, None)
    record = ScanRecord(Path(name), name)
    return ScanAnalysis(name, record, covariates, False, None, summary, partial_region)


def build_cohort(heads_mm, table, **settings):
    """Return the study and the analysis of the named `heads_mm`, whose rows are in `table`."""
    study = Study(TEMPLATE, "pointnet", Analysis(**settings), covariates=table)
    covariates = parse_covariates(heads_mm, table)
    analyses = [create_analysis(name, each) for name, each in covariates.items()]
    fits = {name: create_fit(head_mm) for name, head_mm in heads_mm.items()}
    return study, analyze_cohort(analyses, fits, study, resolve_groups(study, heads_mm))


def create_frame_mesh(mesh):
    """Return `mesh` at the size of a head, as a template's fitting frame has it."""
    centred = mesh.vertices - mesh.vertices.mean(0)
    return Mesh(75 * centred / np.linalg.norm(centred, axis=1).mean(), mesh.triangles)
