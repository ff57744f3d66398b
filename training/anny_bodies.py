"""Human meshes from the anny model, in millimetres, with the origin between the eyes."""

import re
from importlib.resources import files

import anny
import numpy as np
import torch
from scipy.spatial.transform import Rotation

from cranioshape.geometry.mesh import Mesh

_FACE_PARTS = re.compile(
    r"cheek|chin|ear-|eye|forehead|head-(fat|back|age|scale)|mouth|nose|neck-(double|scale|back)"
)
_SKIPPED_PARTS = re.compile(r"(mouth|nose)-trans-out")
# Maximum strength of each facial expression.
_MAX_EXPRESSION_STRENGTHS = {
    "jawOpen": 0.35,
    "eyeBlink": 1.0,
    "mouthSmile": 0.7,
    "mouthFrown": 0.6,
    "cheekPuff": 0.4,
}
# Standard deviation of each joint's rotation, in radians.
_JOINT_STDS_RAD = {
    "upperarm01": 0.8,
    "lowerarm01": 0.6,
    "wrist": 0.3,
    "upperleg01": 0.4,
    "lowerleg01": 0.4,
    "spine02": 0.12,
    "neck01": 0.17,
    "neck02": 0.12,
    "finger": 0.12,
}


class BodyGenerator:
    def __init__(self) -> None:
        model = anny.Anny(local_changes="default", facial_actions="all", phenotypes="all")
        self._model = model.to(dtype=torch.float32)
        self.triangles = model.faces.numpy()
        with (files("anny") / "data/template_mesh_internal_cavities.pth").open("rb") as file:
            self.hidden_vertices = torch.load(file, weights_only=True)["vertex_indices"]

    def _build_mesh(self, **settings: object) -> Mesh:
        output = self._model(**settings)
        eye_midpoint = output["bone_poses"][0, -2:, :3, 3].mean(0)
        return Mesh(1000 * (output["vertices"][0] - eye_midpoint).double().numpy(), self.triangles)

    def build_mean_body(self, age: float) -> Mesh:
        """Return the mean body at `age`: -1/3 is a newborn, 0 a baby, 2/3 a young adult."""
        return self._build_mesh(phenotype_kwargs={"age": age})

    def extract_hand(self, adult: Mesh) -> Mesh:
        """Return a left hand and forearm."""
        max_x_mm = adult.vertices[:, 0].max()
        return adult.select_triangles(
            adult.triangle_centres[:, 0] > max_x_mm - 190
        ).extract_largest_component()

    def sample_body(self, rng: np.random.Generator, is_posed: bool) -> Mesh:
        """Sample a body; 55% are infants."""
        model = self._model
        phenotype = {name: rng.beta(2, 2) for name in model.phenotype_labels}
        phenotype["age"] = rng.uniform(-0.2, 0.15) if rng.random() < 0.55 else rng.uniform(0.15, 1)
        symmetric_changes: dict[str, float] = {}
        changes = {
            name: symmetric_changes.setdefault(re.sub("^[lr]-", "", name), rng.normal(0, 0.3))
            + rng.normal(0, 0.04)
            for name in model.local_change_labels
            if _FACE_PARTS.search(name) and not _SKIPPED_PARTS.search(name)
        }
        strengths = {
            expression: max_strength * rng.random() * (rng.random() < 0.3)
            for expression, max_strength in _MAX_EXPRESSION_STRENGTHS.items()
        }
        actions = {
            action: strength
            for action in model.facial_action_labels
            for expression, strength in strengths.items()
            if expression in action
        }
        pose = np.tile(np.eye(4, dtype=np.float32), (1, model.bone_count, 1, 1))
        for bone_index, name in enumerate(model.bone_labels):
            stds = [std for joint, std in _JOINT_STDS_RAD.items() if name.startswith(joint)]
            std_rad = sum(stds) if is_posed else 0.0
            pose[0, bone_index, :3, :3] = Rotation.from_rotvec(
                rng.normal(0, std_rad, 3)
            ).as_matrix()
        return self._build_mesh(
            pose_parameters=torch.from_numpy(pose),
            phenotype_kwargs=phenotype,
            local_changes_kwargs=changes,
            facial_actions=actions,
        )
