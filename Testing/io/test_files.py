import csv
import json

import pytest

from cranioshape.io.files import collect_named_inputs
from cranioshape.io.landmarks import read_landmarks, read_points
from cranioshape.io.tables import write_table
from cranioshape.schema.errors import InputError

SUFFIXES = (".ply", ".stl", ".nii.gz")


def create_files(root, *names):
    for name in names:
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).touch()
    return [root / name for name in names]


@pytest.mark.parametrize(
    ("files", "names"),
    [
        (["a.b.ply", "c.nii.gz", "D.STL"], ["a.b", "c", "D"]),
        (["x/head.ply", "y/head.ply", "y/other.ply"], ["x_head", "y_head", "other"]),
        (["p/v1/head.ply", "q/v1/HEAD.ply"], ["p_v1_head", "q_v1_HEAD"]),
        (["head.ply", "head.stl"], ["head_ply", "head_stl"]),
    ],
)
def test_names_drop_the_extension_and_never_collide(tmp_path, files, names):
    assert list(collect_named_inputs(create_files(tmp_path, *files), SUFFIXES)) == names


def test_directory_expands_to_its_meshes_without_duplicates(tmp_path):
    first, second, *_ = create_files(tmp_path, "a.ply", "b.stl", "._a.ply", "notes.txt")
    assert collect_named_inputs([tmp_path, first], SUFFIXES) == {"a": first, "b": second}


def test_unsupported_mesh_is_an_input_unless_a_supported_one_shares_its_stem(tmp_path):
    first, _, other = create_files(tmp_path, "a.ply", "a.3mf", "b.wrl")
    assert collect_named_inputs([tmp_path], SUFFIXES) == {"a": first, "b": other}


def test_points_come_from_every_list_and_need_labels_only_as_landmarks(tmp_path):
    lists = [
        {"coordinateSystem": frame, "controlPoints": [{"label": "", "position": [1, 2, 3]}]}
        for frame in ("LPS", "RAS")
    ]
    (path := tmp_path / "a.mrk.json").write_text(json.dumps({"markups": lists}))
    assert [point.tolist() for _, point in read_points(path)] == [[1, 2, 3], [-1, -2, 3]]
    with pytest.raises(InputError, match="same label"):
        read_landmarks(path)


def test_text_in_a_table_is_never_a_formula(tmp_path):
    write_table(
        tmp_path / "t.csv", [{"name": "=1+1", "score": -0.5}, {"name": "Zoë, 2", "extra": None}]
    )
    with (tmp_path / "t.csv").open(encoding="utf-8-sig", newline="") as file:
        assert list(csv.reader(file)) == [
            ["name", "score", "extra"],
            ["'=1+1", "-0.5", ""],
            ["Zoë, 2", "", ""],
        ]
