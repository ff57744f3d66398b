"""Open surfaces: trimming them along a curve, and thickening them into solids."""

import numpy as np

from cranioshape.geometry.mesh import Mesh
from cranioshape.geometry.remeshing import list_directed_edges, split_edges

# A vertex on the curve would give coincident vertices, which an STL reader would weld.
_MIN_ABSOLUTE_VALUE = 0.02


def trim_sheet(sheet: Mesh, values: np.ndarray) -> Mesh:
    """Return the part of `sheet` in which the linearly interpolated (V,) `values` are positive."""
    values = np.copysign(np.maximum(np.abs(values), _MIN_ABSOLUTE_VALUE), values)
    edges = np.sort(np.column_stack(list_directed_edges(sheet)))
    is_crossed = values[edges].prod(1) < 0
    split = split_edges(sheet, lambda *_: is_crossed)
    starts, ends = np.unique(edges[is_crossed], axis=0).T
    fractions = (values[starts] / (values[starts] - values[ends]))[:, None]
    split.vertices[len(values) :] = (
        sheet.vertices[starts] * (1 - fractions) + sheet.vertices[ends] * fractions
    )
    values = np.r_[values, np.zeros(len(starts))]
    return split.select_triangles(values[split.triangles].min(1) >= 0)


def thicken_sheet(sheet: Mesh, offsets_mm: np.ndarray) -> Mesh:
    """Return the solid between `sheet` and its copy at the (V, 3) `offsets_mm` in front of it."""
    count = len(sheet.vertices)
    starts, ends = list_directed_edges(sheet)
    is_boundary = ~np.isin(starts * count + ends, ends * count + starts)
    starts, ends = starts[is_boundary], ends[is_boundary]
    return Mesh(
        np.r_[sheet.vertices, sheet.vertices + offsets_mm],
        np.r_[
            sheet.triangles[:, ::-1],
            sheet.triangles + count,
            np.c_[starts, ends, ends + count],
            np.c_[starts, ends + count, starts + count],
        ],
    )
