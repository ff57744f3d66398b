"""Build the head template with its modes, and the bodies, hands and hair of simulated scans."""

import numpy as np
import pymeshlab
import torch
import trimesh
from scipy import ndimage
from scipy.spatial import KDTree
from tqdm import trange
from vtkmodules.vtkCommonDataModel import vtkPlane
from vtkmodules.vtkFiltersCore import vtkClipPolyData, vtkQuadricDecimation, vtkTriangleFilter

from cranioshape.geometry.closest_points import SurfaceLocator
from cranioshape.geometry.mesh import Mesh, concatenate_meshes, normalize_vectors
from cranioshape.geometry.meshing import extract_isosurface
from cranioshape.geometry.sampling import sample_farthest_indices
from cranioshape.geometry.spline import ThinPlateSpline
from cranioshape.geometry.transforms import MIRROR_X, build_affine, fit_similarity, transform_points
from cranioshape.geometry.volume import Grid, Volume
from cranioshape.geometry.voxelising import voxelise
from cranioshape.geometry.vtk_bridge import from_polydata, run_filter, to_polydata
from cranioshape.io.meshes import read_mesh
from cranioshape.networks.weights import get_pretrained_path, save_arrays
from training.anny_bodies import BodyGenerator
from training.data_files import get_data_directory

_TEMPLATE_AGE = 0.1
# Anny's heads are too small for their age.
_EYES_TO_TEMPLATE = build_affine(1.15 * np.eye(3)) @ build_affine(np.eye(3), (0, -46, -8))
_NECK_POINT_MM = np.array([0, -36.0, -93.0])
_NECK_NORMAL = normalize_vectors(np.array([0, -0.37, 0.93]))
_Y_UP_TO_LPS = build_affine([[1, 0, 0], [0, 0, -1], [0, 1, 0]])
_EDGE_MM, _CONTROL_COUNT, _MODE_COUNT, _HEAD_COUNT, _BODY_COUNT = 3.0, 2048, 80, 800, 32
_BODY_TRIANGLE_COUNT, _HAND_TRIANGLE_COUNT, _HAIR_TRIANGLE_COUNT = 3000, 900, 1000
# Indices into the Multi-PIE list of 68.
_FACE_LANDMARKS = {
    "nasion": 27, "pronasale": 30, "subnasale": 33, "gnathion": 8,
    "exocanthion_right": 36, "endocanthion_right": 39, "endocanthion_left": 42,
    "exocanthion_left": 45, "cheilion_right": 48, "cheilion_left": 54,
}  # fmt: skip
_LEFT_TRAGION_MM = np.array([63.0, 2.0, -19.0])


def _clip_with_plane(mesh: Mesh, point: np.ndarray, normal: np.ndarray) -> Mesh:
    plane, clip = vtkPlane(), vtkClipPolyData()
    plane.SetOrigin(*point)
    plane.SetNormal(*normal)
    clip.SetClipFunction(plane)
    return from_polydata(run_filter(vtkTriangleFilter(), run_filter(clip, to_polydata(mesh))))


def _remesh_head(body_mm: Mesh) -> Mesh:
    """Return the uniformly remeshed skin, with eyes and mouth closed as in a surface scan."""
    skin = body_mm.extract_largest_component()
    skin = Mesh(*trimesh.remesh.subdivide_loop(skin.vertices, skin.triangles, 2))
    grid = Grid.create_centred((480, 440, 360), 0.5)
    solid_kji = voxelise(skin, grid).array_kji
    for eyeball in trimesh.Trimesh(body_mm.vertices, body_mm.triangles).split():
        if len(eyeball.vertices) < 100:
            hull = eyeball.convex_hull
            solid_kji |= voxelise(
                Mesh(np.array(hull.vertices), np.array(hull.faces)), grid
            ).array_kji
    closed_kji = ndimage.binary_fill_holes(
        ndimage.gaussian_filter(solid_kji.astype(np.float32), 2) > 0.2
    )
    closed_kji = solid_kji | ndimage.binary_erosion(closed_kji, iterations=2, border_value=1)
    head = extract_isosurface(
        Volume(ndimage.gaussian_filter(closed_kji.astype(np.float32), 2.2), grid.ijk_to_mm)
    )
    half = _clip_with_plane(
        _clip_with_plane(head, _NECK_POINT_MM, _NECK_NORMAL), np.zeros(3), np.array([1.0, 0, 0])
    )
    half = half.weld_vertices().extract_largest_component()

    meshes = pymeshlab.MeshSet()
    meshes.add_mesh(pymeshlab.Mesh(half.vertices, half.triangles))
    meshes.meshing_isotropic_explicit_remeshing(
        targetlen=pymeshlab.PureValue(_EDGE_MM), iterations=12, featuredeg=80.0
    )
    half = Mesh(meshes.current_mesh().vertex_matrix(), meshes.current_mesh().face_matrix())
    half.vertices[half.is_boundary_vertex & (half.vertices[:, 0] < 0.5), 0] = 0
    return concatenate_meshes([half, half.apply_transform(MIRROR_X)]).weld_vertices()


def _register_ict(adult: Mesh, ict: Mesh, controls: np.ndarray) -> np.ndarray:
    """Return the vertices of an adult in the template's topology, registered to the ICT head."""
    surface, vertices = SurfaceLocator(ict), adult.vertices
    nose_shift = ict.vertices[ict.vertices[:, 1].argmin()] - vertices[vertices[:, 1].argmin()]
    vertices = vertices + nose_shift
    for _ in range(30):
        vertices = transform_points(
            fit_similarity(vertices, surface.find_closest(vertices).points), vertices
        )
    for smoothing in (3000.0, 1000.0, 300.0, 100.0, 30.0, 10.0):
        warp = ThinPlateSpline(vertices[controls], vertices, smoothing).to_matrix()
        for _ in range(6):
            vertices = vertices + warp @ (
                surface.find_closest(vertices[controls]).points - vertices[controls]
            )
    return vertices


def _decimate_and_pad(mesh: Mesh, triangle_count: int) -> tuple[np.ndarray, np.ndarray]:
    """Return the vertices and triangles of `mesh`, decimated and padded to `triangle_count`."""
    decimation = vtkQuadricDecimation()
    decimation.SetTargetReduction(max(1 - 0.97 * triangle_count / len(mesh.triangles), 0))
    mesh = from_polydata(run_filter(decimation, to_polydata(mesh.weld_vertices())))
    mesh = mesh.select_triangles(np.argsort(-mesh.triangle_areas).argsort() < triangle_count)
    return mesh.vertices, np.pad(
        mesh.triangles, ((0, triangle_count - len(mesh.triangles)), (0, 0))
    )


def _stack_meshes(name: str, meshes: list[Mesh], triangle_count: int) -> dict[str, torch.Tensor]:
    padded_meshes = [_decimate_and_pad(mesh, triangle_count) for mesh in meshes]
    max_vertex_count = max(len(vertices) for vertices, _ in padded_meshes)
    vertices = np.stack(
        [
            np.pad(vertices, ((0, max_vertex_count - len(vertices)), (0, 0)))
            for vertices, _ in padded_meshes
        ]
    )
    return {
        f"{name}_vertices_mm": torch.tensor(vertices).half(),
        f"{name}_triangles": torch.tensor(
            np.stack([triangles for _, triangles in padded_meshes]), dtype=torch.int16
        ),
    }


def _fit_hair_to_head(hair: Mesh, head: Mesh) -> Mesh:
    """Stretch a hair style so that its crown lies just outside the template's."""
    crown = hair.vertices[hair.vertices[:, 2] > hair.vertices[:, 2].max() - 0.9]
    low, high = np.quantile(crown, [0.01, 0.99], axis=0)
    scales = (np.ptp(head.vertices, axis=0)[[0, 1, 1]] + (0, 10, 10)) / (high - low)[[0, 1, 1]]
    top = np.array([0, (low[1] + high[1]) / 2, high[2]])
    return hair.apply_transform(
        build_affine(np.diag(scales), (0, 5, head.vertices[:, 2].max() + 7) - scales * top)
    )


def _align_hand(hand: Mesh) -> Mesh:
    """Transform `hand` so that the palm is at the origin, in the xy plane."""
    outer = hand.vertices[hand.vertices[:, 0] > hand.vertices[:, 0].max() - 100]
    axes = np.linalg.svd(outer - outer.mean(0), full_matrices=False)[2]
    return hand.apply_transform(build_affine(axes) @ build_affine(np.eye(3), -outer.mean(0)))


def prepare_head_assets() -> None:
    rng, body_generator = np.random.default_rng(0), BodyGenerator()
    infant = body_generator.build_mean_body(_TEMPLATE_AGE).apply_transform(_EYES_TO_TEMPLATE)
    head = _remesh_head(infant)
    controls = sample_farthest_indices(head.vertices, _CONTROL_COUNT)

    # A spline from anny's skin maps any of its heads to the template's vertices.
    is_on_skin = SurfaceLocator(head).find_closest(infant.vertices).distances < 2.5
    source_indices = np.setdiff1d(np.flatnonzero(is_on_skin), body_generator.hidden_vertices)
    interpolation_matrix = ThinPlateSpline(
        infant.vertices[source_indices], head.vertices, smoothing=1.0
    ).to_matrix()

    def map_to_template(body: Mesh) -> tuple[np.ndarray, np.ndarray]:
        vertices = interpolation_matrix @ body.vertices[source_indices]
        to_template = fit_similarity(vertices, head.vertices)
        return transform_points(to_template, vertices), to_template

    ict_arrays = np.load(get_data_directory() / "heads/ict_facekit.npz")
    ict = Mesh(ict_arrays["neutral"].astype(float), ict_arrays["triangles"]).apply_transform(
        _Y_UP_TO_LPS
    )
    adult = body_generator.build_mean_body(2 / 3)
    on_ict = _register_ict(
        head.with_vertices(interpolation_matrix @ adult.vertices[source_indices]), ict, controls
    )
    from_ict = fit_similarity(on_ict, head.vertices)
    closest_to_controls = SurfaceLocator(ict).find_closest(on_ict[controls])
    ict_modes = SurfaceLocator(ict).interpolate(
        ict_arrays["modes"].astype(float).transpose(1, 0, 2), closest_to_controls
    )
    ict_modes = ict_modes.transpose(1, 0, 2) @ (from_ict @ _Y_UP_TO_LPS)[:3, :3].T
    ict_offsets = (transform_points(from_ict, on_ict) - map_to_template(adult)[0])[controls]

    shapes = []
    for _ in trange(_HEAD_COUNT, desc="Heads"):
        base = map_to_template(body_generator.sample_body(rng, is_posed=False))[0][controls]
        for _ in range(3):
            shape = (
                base
                + rng.random() * ict_offsets
                + 0.7 * np.tensordot(rng.normal(size=100), ict_modes, 1)
            )
            shapes.append(
                transform_points(fit_similarity(shape, head.vertices[controls]), shape).ravel()
            )
    mean = np.mean(shapes, 0)
    _, singular_values, directions = np.linalg.svd(np.array(shapes) - mean, full_matrices=False)
    modes = (singular_values[:, None] * directions)[:_MODE_COUNT] / np.sqrt(len(shapes))

    face_points = ict.vertices[ict_arrays["landmarks68"][list(_FACE_LANDMARKS.values())]]
    landmarks = dict(
        zip(_FACE_LANDMARKS, KDTree(on_ict).query(face_points)[1].tolist(), strict=True)
    )
    vertex_tree = KDTree(head.vertices)
    landmarks["tragion_left"] = int(vertex_tree.query(_LEFT_TRAGION_MM)[1])
    for name, vertex in list(landmarks.items()):  # exactly symmetric, as the template is
        x, y, z = head.vertices[vertex]
        if name.endswith("_left"):
            landmarks[name.replace("_left", "_right")] = int(vertex_tree.query((-x, y, z))[1])
        elif not name.endswith("_right"):
            midline = np.flatnonzero(head.vertices[:, 0] == 0)
            landmarks[name] = int(midline[KDTree(head.vertices[midline]).query((0, y, z))[1]])
    arrays = {
        "vertices_mm": torch.tensor(head.vertices).float(),
        "triangles": torch.tensor(head.triangles.copy(), dtype=torch.int16),
        "controls": torch.tensor(controls),
        "modes_mm": torch.tensor(modes.reshape(_MODE_COUNT, -1, 3)).half(),
        "mean_mm": torch.tensor(mean.reshape(-1, 3)).float(),
    }
    save_arrays(get_pretrained_path("head_template"), arrays, {"landmarks": landmarks})

    boundary_indices = np.flatnonzero(head.is_boundary_vertex)
    ring = boundary_indices[sample_farthest_indices(head.vertices[boundary_indices], 16)]
    is_head = ((infant.triangle_centres - _NECK_POINT_MM) @ _NECK_NORMAL > 2) & (
        np.abs(infant.triangle_centres[:, 0]) < 80
    )
    is_head |= np.isin(infant.triangles, body_generator.hidden_vertices).any(1)
    bodies, rings = [], []
    for _ in range(_BODY_COUNT):
        body = body_generator.sample_body(rng, is_posed=True)
        vertices, to_template = map_to_template(body)
        bodies.append(
            body.apply_transform(to_template).select_triangles(~is_head).extract_largest_component()
        )
        rings.append(vertices[ring])
    hair_paths = sorted((get_data_directory() / "heads/hair").glob("*.obj"))
    hair = [
        _fit_hair_to_head(read_mesh(path).apply_transform(_Y_UP_TO_LPS), head)
        for path in hair_paths
    ]
    hair_coverage = [
        KDTree(normalize_vectors(hair_mesh.sample_surface(50000, rng)[0])).query(
            normalize_vectors(head.vertices)
        )[0]
        < 0.02
        for hair_mesh in hair
    ]
    props = {
        "neck_ring": torch.tensor(ring),
        "body_rings_mm": torch.tensor(np.array(rings)).half(),
        "hair_covers": torch.tensor(np.array(hair_coverage)),
        **_stack_meshes("body", bodies, _BODY_TRIANGLE_COUNT),
        **_stack_meshes(
            "hand", [_align_hand(body_generator.extract_hand(adult))], _HAND_TRIANGLE_COUNT
        ),
        **_stack_meshes("hair", hair, _HAIR_TRIANGLE_COUNT),
    }
    save_arrays(get_pretrained_path("scan_props"), props, {})
