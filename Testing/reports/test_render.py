from cranioshape.geometry.transforms import build_affine
from cranioshape.reports.render import FRONT, render_meshes


def test_front_view_shows_left_on_the_right_and_occludes_by_depth(ellipsoid_mesh):
    ball = ellipsoid_mesh.with_vertices(
        (ellipsoid_mesh.vertices - ellipsoid_mesh.vertices.mean(0)) / [3, 2, 1]
    )
    up_left = ball.apply_transform(build_affine([[1, 0, 0], [0, 1, 0], [0, 0, 1]], [25, 0, 25]))
    behind = up_left.with_vertices(up_left.vertices - [0, -40, 0])
    image = render_meshes([(up_left, (1, 0, 0)), (behind, (0, 0, 1))], FRONT, (0, 0, 0), 100, 100)
    assert image[25, 75].tolist()[1:] == [0, 0]
    assert image[25, 25].tolist() == image[75, 75].tolist() == [255, 255, 255]
