"""The pretrained template of the head, with its regions and its range of sizes."""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import cache, cached_property

import numpy as np
from scipy.spatial import KDTree
from scipy.special import expit

from cranioshape.geometry.mesh import Mesh
from cranioshape.networks.weights import get_pretrained_path, load_arrays
from cranioshape.trace.template import Region, Template

_PROTRUSION_RADII_MM = {"pronasale": 22, "tragion_left": 30, "tragion_right": 30}
_EAR_CENTRE_MM, _EAR_RADIUS_MM = (66.0, 9.0, -21.0), 31.0


@dataclass(frozen=True)
class HeadTemplate(Template):
    """A symmetric, evenly meshed child's head, with LPS axes and the origin at its centre."""

    modes_mm: np.ndarray
    """(M, K, 3): the variation of the controls among people, at one standard deviation."""
    mean_mm: np.ndarray
    """(K, 3): the controls of those people's mean head."""

    is_custom = False
    relative_size_range = (0.55, 1.6)  # from a premature baby to a large adult
    # Not inches, in which a large adult is nearly the size of a small baby in centimetres.
    recognized_units = ("mm", "cm", "m")

    @cached_property
    def regions(self) -> Mapping[Region, np.ndarray]:
        vertices_mm = self.mesh_mm.vertices
        x, y, z = vertices_mm.T
        landmarks_mm = self.interpolate_landmarks(vertices_mm)
        centres_mm = [landmarks_mm[name] for name in _PROTRUSION_RADII_MM]
        distances_mm = np.linalg.norm(vertices_mm[:, None] - centres_mm, axis=2)
        is_below_vault = self.vault_weights < 0.5
        return {
            Region.WHOLE: np.ones(len(vertices_mm), bool),
            Region.CRANIUM: self.vault_weights > 0.5,
            Region.FACE: (y < -45) & (z < 25),
            Region.CENTRAL_FACE: is_below_vault & (y < -55) & (z > -70) & (np.abs(x) < 45),
            Region.IDENTIFYING_FEATURES: (y < -25) & ((x / 54) ** 2 + ((z + 34) / 56) ** 2 < 1),
            Region.EARS: np.linalg.norm(np.c_[np.abs(x), y, z] - _EAR_CENTRE_MM, axis=1)
            < _EAR_RADIUS_MM,
            Region.NOSE_AND_EARS: (distances_mm < list(_PROTRUSION_RADII_MM.values())).any(1),
        }

    @cached_property
    def mirror_indices(self) -> np.ndarray:
        return KDTree(self.mesh_mm.vertices).query(self.mesh_mm.vertices * (-1, 1, 1))[1]

    def mirror_vertices(self, vertices: np.ndarray) -> np.ndarray:
        """Return the mirror image of a head's (V, 3) `vertices`, in the same correspondence."""
        return vertices[self.mirror_indices] * (-1, 1, 1)

    @cached_property
    def vault_weights(self) -> np.ndarray:
        """(V,): 1 above the brows and ears and behind them, falling to 0 on face, ears and neck."""
        _, y, z = self.mesh_mm.vertices.T
        return expit((z - 18 + np.maximum(y - 25, 0)) / 4)

    @cached_property
    def neck_weights(self) -> np.ndarray:
        """(V,): 1 along the lower boundary, where collars and shoulders are close."""
        vertices_mm = self.mesh_mm.vertices
        distances_mm = KDTree(vertices_mm[self.mesh_mm.is_boundary_vertex]).query(vertices_mm)[0]
        return expit((12 - distances_mm) / 3)


@cache
def load_head_template() -> HeadTemplate:
    tensors, settings = load_arrays(get_pretrained_path("head_template"))
    arrays = {name: tensor.numpy() for name, tensor in tensors.items()}
    return HeadTemplate(
        mesh_mm=Mesh(arrays["vertices_mm"].astype(float), arrays["triangles"].astype(np.int64)),
        control_indices=arrays["controls"],
        landmarks={
            name: (np.array([index]), np.ones(1)) for name, index in settings["landmarks"].items()
        },
        to_frame=np.eye(4),
        modes_mm=arrays["modes_mm"],
        mean_mm=arrays["mean_mm"],
    )
