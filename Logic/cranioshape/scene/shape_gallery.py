"""Shows every fit of a model in one grid, in the order of the subject list."""

import math

import numpy as np

from cranioshape.scene import display, nodes, shape_glyphs
from cranioshape.scene.shape_state import GALLERY_ROLES, ShapeState
from cranioshape.schema.shape_requests import GalleryView, SubjectSummary
from cranioshape.schema.trace_state import MAP_TITLES

_FRAME_ARRAY, _SUBJECT_INDEX_ARRAY, _ERROR_ARRAY = "frame_lps", "subject_index", "error_mm"
_TILE_SPACING = 1.3
# The labels' size, in percent of the view, times the grid's column count.
_LABEL_SCALE = 9.0


def _format_label(rank: int, subject: SubjectSummary) -> str:
    marks = (("flagged",) if subject.is_flagged else ()) + subject.review
    return f"{rank}. {subject.name}" + (f" ({', '.join(marks)})" if marks else "")


class GalleryDisplay(ShapeState):
    def store_gallery(self, gallery: GalleryView) -> None:
        indices_by_name = {s.name: index for index, s in enumerate(self.results.subjects)}
        subject_indices = [indices_by_name[name] for name in gallery.names]
        mesh = shape_glyphs.repeat_mesh(gallery.vertices_mm, gallery.triangles)
        arrays = {
            _FRAME_ARRAY: mesh.vertices,
            _SUBJECT_INDEX_ARRAY: np.repeat(subject_indices, gallery.vertices_mm.shape[1]),
            _ERROR_ARRAY: gallery.errors_mm.ravel(),
        }
        node = self.ensure_result_node("gallery", "Model", "Gallery")
        nodes.set_mesh(node, mesh, arrays)
        display.colour_by_array(node, _ERROR_ARRAY, MAP_TITLES[_ERROR_ARRAY], 0, 1)

    def arrange_gallery(self) -> None:
        """Show the stored gallery from the selected direction. A failed fit has only its label."""
        node, subjects = self.get_node("gallery"), self.results.subjects
        arrays = nodes.get_model_arrays(node)
        rotation = shape_glyphs.get_view_rotation(self.settings.view_direction)
        vertices_mm = arrays[_FRAME_ARRAY] @ rotation
        low_mm, high_mm = np.percentile(vertices_mm, (0.1, 99.9), axis=0)
        tile_mm = _TILE_SPACING * (high_mm - low_mm)[::2].max()
        column_count = math.ceil(math.sqrt(len(subjects)))
        rows, columns = np.divmod(np.arange(len(subjects)), column_count)
        centres_mm = tile_mm * np.c_[columns, 0 * rows, -rows]
        mesh = nodes.get_local_mesh(node).with_vertices(
            vertices_mm + centres_mm[arrays[_SUBJECT_INDEX_ARRAY].astype(int)]
        )
        nodes.set_mesh(node, mesh, arrays)
        shape_glyphs.set_labels(
            self.ensure_result_node("gallery_labels", "MarkupsFiducial", "Gallery labels"),
            [_format_label(rank, subject) for rank, subject in enumerate(subjects, 1)],
            centres_mm + np.array([-0.4 * tile_mm, 0, low_mm[2] - 0.1 * tile_mm]),
            min(3.0, max(1.0, _LABEL_SCALE / column_count)),
        )
        self.show_only(GALLERY_ROLES)
        self.clear_selection()
        shape_glyphs.frame_grid(mesh)
