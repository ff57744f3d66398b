import numpy as np
import pytest
from output_directories import copy_released

from cranioshape import rebuild_shape_model


def test_statismo_file_has_the_types_that_scalismo_reads(tmp_path):
    h5py = pytest.importorskip("h5py")
    assert rebuild_shape_model(copy_released("model", tmp_path / "model")).exit_status == 0
    with h5py.File(tmp_path / "model/exports/statismo.h5") as file:
        for name in ("representer/cells", "version/majorVersion", "version/minorVersion"):
            assert file[name].dtype == np.int32
        for name in ("representer/points", "model/mean", "model/pcaBasis", "model/pcaVariance"):
            assert file[name].dtype == np.float32
        assert len(file["representer/cells"]) == len(file["representer/points"]) == 3
