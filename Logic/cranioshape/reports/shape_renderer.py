"""Pictures of shapes. Faces are smoothed away unless the study's `faces` is set."""

from collections.abc import Callable, Sequence
from functools import cached_property

import numpy as np
from numpy.typing import ArrayLike
from scipy import sparse
from scipy.sparse.linalg import splu

from cranioshape.geometry.mesh import Mesh
from cranioshape.geometry.transforms import transform_points
from cranioshape.reports.colours import BONE_RGB, SKIN_RGB, map_to_colours
from cranioshape.reports.page import encode_images
from cranioshape.reports.render import FRONT, LEFT, TOP, render_meshes
from cranioshape.shape_model.study import Study
from cranioshape.trace.fit import Fit
from cranioshape.trace.template import Region, Template

ALL_VIEWS = (FRONT, LEFT, (0, 1, 0), (-1, 0, 0), TOP)
_OBLIQUE_VIEWS = ((0.8, -1, 0.15), (-0.8, 1, 0.5))
_ERROR_LIMIT_MM = 1.0
_NAN_RGB = (0.8, 0.8, 0.8)


def build_face_smoother(template: Template) -> Callable[[np.ndarray], np.ndarray]:
    """Return a function of (V, 3) vertices that interpolates across the identifying features."""
    is_face = template.regions[Region.IDENTIFYING_FEATURES]
    laplacian = sparse.eye_array(len(is_face)) - template.mesh_mm.neighbour_mean
    bending = (laplacian.T @ laplacian).tocsr()[is_face]
    boundary_terms, solver = bending[:, ~is_face], splu(bending[:, is_face].tocsc())

    def smooth_face(vertices: np.ndarray) -> np.ndarray:
        vertices = vertices.copy()
        vertices[is_face] = solver.solve(-boundary_terms @ vertices[~is_face])
        return vertices

    return smooth_face


def map_signed_colours(values: np.ndarray, limit: float) -> np.ndarray:
    """Return diverging colours from `-limit` to `limit`, and grey for NaN."""
    colours = map_to_colours(np.nan_to_num(values), -limit, limit, "signed")
    return np.where(np.isnan(values)[:, None], _NAN_RGB, colours)


class ShapeRenderer:
    def __init__(self, study: Study) -> None:
        self._template = study.template
        has_face = Region.IDENTIFYING_FEATURES in study.template.regions
        self.hides_faces = has_face and not study.analysis.faces
        self.rgb = SKIN_RGB if has_face else BONE_RGB
        self.error_limit_mm = _ERROR_LIMIT_MM / study.template.to_frame[0, 0]

    @cached_property
    def _smooth_face(self) -> Callable[[np.ndarray], np.ndarray]:
        return build_face_smoother(self._template)

    def render_views(
        self,
        mesh: Mesh,
        colours: ArrayLike,
        views: Sequence[ArrayLike],
        size_px: int = 220,
        framing_mesh: Mesh | None = None,
    ) -> list[np.ndarray]:
        """Draw `mesh` from each of `views`, at the scale of `framing_mesh` if one is given."""
        vertices = (framing_mesh or mesh).vertices
        centre, width = (vertices.min(0) + vertices.max(0)) / 2, np.ptp(vertices, axis=0).max()
        # A mesh of the cranium alone has fewer vertices, and no face.
        if self.hides_faces and len(vertices) == len(self._template.mesh_mm.vertices):
            mesh = mesh.with_vertices(self._smooth_face(mesh.vertices))
        width *= 1.4 if framing_mesh else 1.15
        return [render_meshes([(mesh, colours)], view, centre, width, size_px) for view in views]

    def _get_frame_mesh(self, fit: Fit) -> Mesh:
        vertices_mm = transform_points(fit.scan_to_frame, fit.vertices)
        return self._template.mesh_mm.with_vertices(vertices_mm)

    def render_map(self, fit: Fit, values: np.ndarray, limit: float) -> str:
        """Show the signed (V,) `values` where the scan was observed."""
        colours = map_signed_colours(np.where(fit.observed_mask, values, np.nan), limit)
        return self.render_colours(fit, colours)

    def render_colours(self, fit: Fit, colours: np.ndarray) -> str:
        return encode_images(*self.render_views(self._get_frame_mesh(fit), colours, ALL_VIEWS, 190))

    def render_fit(self, fit: Fit, errors_mm: np.ndarray, scan: Mesh | None) -> str:
        """Show the raw `scan`, if one is given, and then `fit` coloured by `errors_mm`."""
        colours = map_to_colours(errors_mm, 0, self.error_limit_mm)
        images = self.render_views(self._get_frame_mesh(fit), colours, (*_OBLIQUE_VIEWS, TOP))
        if scan:
            layers = [(scan.apply_transform(fit.scan_to_frame), self.rgb)]
            images.insert(0, render_meshes(layers, _OBLIQUE_VIEWS[0], (0, 0, 0), 290, 220))
        return encode_images(*images)
