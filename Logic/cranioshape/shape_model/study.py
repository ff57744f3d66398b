"""The settings of a model, with which it is rebuilt and new scans are fitted."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path

import numpy as np
from scipy.spatial import KDTree

from cranioshape.covariates.schema import Row
from cranioshape.covariates.table import note_unmatched_scans
from cranioshape.geometry.mesh import Mesh
from cranioshape.schema.errors import InputError
from cranioshape.schema.notes import Note, NoteCode
from cranioshape.schema.settings import Analysis
from cranioshape.schema.shape_settings import AnalysisChanges
from cranioshape.schema.table_format import INFERRED_FORMAT, TableFormat
from cranioshape.shape_model.measures import EXTREMAL_LANDMARKS
from cranioshape.shape_model.patches import SurfacePatches
from cranioshape.shape_model.records import FitterId
from cranioshape.trace.template import Region, Template


def require_applicable_changes(changes: AnalysisChanges, template: Template) -> None:
    if changes.mirror and not template.is_custom:
        raise InputError(
            "--mirror applies to a custom template; to mirror heads, give a `side` column"
        )


@dataclass(frozen=True)
class Study:
    template: Template
    backbone: str
    analysis: Analysis
    custom_weights_path: Path | None = None
    """TRACE's weights, if the user supplied them or they were adapted to this cohort."""
    covariates: dict[str, Row] = field(default_factory=dict)
    table_format: TableFormat = INFERRED_FORMAT
    """What the user has stated about earlier tables, which also applies to later ones."""
    notes: tuple[Note, ...] = ()
    fitter_id: FitterId | None = None
    """Of the model's fits. None until it has some."""
    refine: bool = True
    """Whether the network's prediction is refined against the scan."""

    def __post_init__(self) -> None:
        if self.analysis.region not in self.template.regions:
            raise InputError(
                f"the {self.analysis.region} is a region of the head template, not of a custom one"
            )
        if not self.refine and not self.uses_network:
            raise InputError("--no-refine with a custom template needs --weights of a network")
        for label, index in self.analysis.landmarks:
            if label in (*self.template.landmarks, *EXTREMAL_LANDMARKS):
                raise InputError(f"the label '{label}' is that of a built-in landmark; rename it")
            if not 0 <= index < len(self.template.mesh_mm.vertices):
                raise InputError(f"the landmark '{label}' has no vertex {index} in the template")

    @property
    def uses_network(self) -> bool:
        return self.custom_weights_path is not None or not self.template.is_custom

    def replace_covariates(
        self, table: dict[str, Row], notes: Sequence[Note], names: Collection[str]
    ) -> "Study":
        """Set the covariates and notes, and note which of the subjects in `names` have no row."""
        other_notes = [note for note in notes if note.code is not NoteCode.UNMATCHED_SCANS]
        unmatched_notes = note_unmatched_scans(names, table) if table else []
        return replace(self, covariates=table, notes=(*unmatched_notes, *other_notes))

    def rename_subjects(self, new_names: Mapping[str, str]) -> "Study":
        """Rename covariates and exclusions, and remove those of subjects not in `new_names`."""
        exclude = tuple(new_names[name] for name in self.analysis.exclude if name in new_names)
        covariates = {new_names[n]: row for n, row in self.covariates.items() if n in new_names}
        return replace(
            self, analysis=replace(self.analysis, exclude=exclude), covariates=covariates
        )

    @cached_property
    def _triangle_mask(self) -> np.ndarray:
        vertex_mask = self.template.regions[Region(self.analysis.region)]
        return vertex_mask[self.template.mesh_mm.triangles].all(1)

    @cached_property
    def region_indices(self) -> np.ndarray:
        """The template's vertices that are modelled."""
        return np.unique(self.template.mesh_mm.triangles[self._triangle_mask])

    @cached_property
    def region_mesh_mm(self) -> Mesh:
        """The mesh of `region_indices`."""
        return self.template.mesh_mm.select_triangles(self._triangle_mask)

    @cached_property
    def region_masks(self) -> dict[Region, np.ndarray]:
        """For each part of the model that a scan can be scored on, its mask of `region_indices`."""
        parts = (Region.CRANIUM, Region.FACE) if self.analysis.region == Region.WHOLE else ()
        masks = self.template.regions
        return {r: masks[r][self.region_indices] for r in (Region.WHOLE, *parts) if r in masks}

    @cached_property
    def patches(self) -> SurfacePatches:
        mesh_mm = self.region_mesh_mm.apply_transform(self.template.to_frame)
        if self.template.mirror_indices is None:
            return SurfacePatches(mesh_mm)
        vertices_mm = mesh_mm.vertices
        return SurfacePatches(mesh_mm, KDTree(vertices_mm).query(vertices_mm * (-1, 1, 1))[1])

    @cached_property
    def particle_indices(self) -> np.ndarray:
        """The control points within the region, as indices into `region_indices`."""
        controls = self.template.control_indices
        return np.searchsorted(
            self.region_indices, controls[np.isin(controls, self.region_indices)]
        )
