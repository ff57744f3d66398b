"""The way from the command's options to the job's settings, without running the job."""

import numpy as np
import pytest

from cranioshape import Design, GuideSettings, InputError, make_implants
from cranioshape.cli import main
from cranioshape.io.landmarks import write_landmarks
from cranioshape.jobs import implant
from cranioshape.schema.implant_settings import ImplantSettings
from cranioshape.schema.results import JobResult


@pytest.fixture
def received_settings(monkeypatch):
    received = []

    def record_settings(bone_paths, output_directory, settings, process_group):
        received.append(settings)
        return JobResult()

    monkeypatch.setattr(implant, "_run_batch", record_settings)
    return received


def test_every_option_of_the_kit_reaches_its_setting(received_settings, tmp_path):
    write_landmarks(holes_path := tmp_path / "holes.mrk.json", {"one": np.array([1.0, 2, 3])})
    options = (
        "--remove tumour.nrrd --corrected fixed.nrrd --edge rebate --overlap 5 --screw-count 6 "
        "--min-screw-bone 4 --flatten 2 --temple 3 --crest 7 --guide --kerf 1.5 "
        "--guide-thickness 4 --guide-clearance 0.3 --guide-screw 2.5 --guide-arms 0 "
        "--guide-direction 0 0 1 --label A-7 --material peek --names --guide-holes"
    )
    main(["implant", "ct.nrrd", "--out", str(tmp_path), *options.split(), str(holes_path)])
    design = Design(
        edge="rebate", overlap_mm=5, auto_screws=True, screw_count=6, min_screw_bone_mm=4,
        flatten_mm=2, temple_mm=3, crest_mm=7,
    )  # fmt: skip
    guide = GuideSettings(
        kerf_mm=1.5, thickness_mm=4, clearance_mm=0.3, screw_mm=2.5, max_arm_mm=0,
        holes=[(1, 2, 3)], direction=(0, 0, 1),
    )  # fmt: skip
    expected = ImplantSettings(
        remove="tumour.nrrd", corrected="fixed.nrrd", design=design, guide=guide, label="A-7",
        material="peek", names=True,
    )  # fmt: skip
    assert received_settings == [expected]


@pytest.mark.parametrize(("guide", "expected"), [(True, GuideSettings()), (False, None)])
def test_api_takes_a_boolean_for_the_guide(received_settings, tmp_path, guide, expected):
    make_implants(["ct.nrrd"], tmp_path, guide=guide)
    assert received_settings[0].guide == expected


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ("--kerf 2", "need --guide"),
        ("--guide --kerf 9", "kerf_mm must be from"),
        ("--guide --kerf nan", "must be finite"),
        ("--overlap 5", "an inlay has no overlap"),
        ("--edge onlay --thickness 4", "from 0.3 to 3"),
        ("--thickness 0.6", "from 1 to 12"),
        ("--screw-count 1", "from 2 to 24"),
        ("--label <b>", "cannot be engraved"),
    ],
)
def test_invalid_option_is_a_usage_error(tmp_path, capsys, options, message):
    with pytest.raises(SystemExit, match="2"):
        main(["implant", "skull.nrrd", "--out", str(tmp_path), *options.split()])
    assert message in capsys.readouterr().err


@pytest.mark.parametrize(
    ("bones", "keywords", "message"),
    [
        (["a.nrrd"], {"design": Design(edge="onlay"), "mould": True}, "too thin to cast"),
        (["a.nrrd"], {"material": "steel"}, "material must be one of"),
        (["a.nrrd"], {"corrected": "absent.nrrd"}, "corrected bone, absent.nrrd, does not exist"),
        (["a.stl"], {"corrected": __file__}, "--corrected applies only to a CT"),
        (["a.nrrd", "b.nrrd"], {"label": "A"}, "A label suits one bone"),
        (["a.nrrd", "b.nrrd"], {"corrected": __file__}, "suit one bone"),
        (["a.nrrd", "b.nrrd"], {"remove": "x", "guide": GuideSettings(holes=[(0, 0, 0)])}, "suit"),
    ],
)
def test_setting_that_cannot_apply_is_refused(tmp_path, bones, keywords, message):
    with pytest.raises(InputError, match=message):
        make_implants(bones, tmp_path, **keywords)
    assert not list(tmp_path.iterdir())
