import numpy as np
import pytest

from cranioshape.geometry.transforms import build_affine
from cranioshape.geometry.volume import Volume
from cranioshape.io.segmentation_file import read_named_segments, write_segmentation
from cranioshape.reports.colours import SEGMENT_RGBS

pytestmark = pytest.mark.slicer


def test_slicer_opens_overlapping_named_segments_and_its_saved_file_reads_back(app, tmp_path):
    ijk_to_lps = build_affine([[-0.5, 0, 0], [0, 0.7, 0.2], [0, 0, 2]], (5, -6, 7))
    boxes = {
        "Skull": np.s_[8:12, 5:20, 10:33],
        "Mandible": np.s_[3:6, 4:9, 12:20],
        "Skin": np.s_[2:15, 3:25, 5:36],
    }
    masks = {name: Volume(np.zeros((20, 30, 40), bool), ijk_to_lps) for name in boxes}
    for name, box in boxes.items():
        masks[name].array_kji[box] = True
    write_segmentation(tmp_path / "case.seg.nrrd", masks, SEGMENT_RGBS)

    node = app.logics["Segmentations"].LoadSegmentationFromFile(str(tmp_path / "case.seg.nrrd"))
    segmentation = node.GetSegmentation()
    segments = [segmentation.GetNthSegment(n) for n in range(segmentation.GetNumberOfSegments())]
    assert [segment.GetName() for segment in segments] == list(boxes)
    assert segments[1].GetColor() == pytest.approx(SEGMENT_RGBS["Mandible"])
    node.GetStorageNode().SetFileName(str(tmp_path / "saved.seg.nrrd"))
    assert node.GetStorageNode().WriteData(node)
    saved = read_named_segments(tmp_path / "saved.seg.nrrd", list(SEGMENT_RGBS))
    assert list(saved) == list(boxes)
    for name, mask in saved.items():
        np.testing.assert_allclose(mask.ijk_to_mm, ijk_to_lps, atol=1e-6)
        np.testing.assert_array_equal(mask.array_kji, masks[name].array_kji)
