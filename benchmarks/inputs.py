"""Inputs for the timing benchmarks, generated from the evaluation data on first use."""

import sys
from dataclasses import dataclass
from functools import cached_property
from itertools import product
from pathlib import Path

import nrrd
import numpy as np
import trimesh

from benchmarks.ct import create_defective_ct
from benchmarks.heads import simulate_cohort
from cranioshape.geometry.meshing import extract_isosurface, smooth_mesh
from cranioshape.geometry.resampling import resample_volume
from cranioshape.geometry.transforms import build_affine
from cranioshape.geometry.volume import Grid
from cranioshape.io.meshes import read_mesh, write_mesh
from cranioshape.io.volumes import read_volume, write_mask
from training.data_files import get_data_directory
from training.ground_truth import SITES, SKULLBREAK_SITES, load_validation_case


@dataclass
class BenchmarkInputs:
    directory: Path

    @property
    def cohort_directory(self) -> Path:
        return get_data_directory() / "heads/cohort"

    @property
    def published_skull_path(self) -> Path:
        """512 x 512 x 256, in 32-bit integers."""
        return get_data_directory() / "skulls/as_published/defective_skull/070.nrrd"

    def get_bone_path(self, site: str, number: int) -> Path:
        path = self.directory / f"{site}_{number:03}.nrrd"
        if not path.exists():
            write_mask(path, load_validation_case(site, number)[0])
        return path

    @property
    def skull_mesh_path(self) -> Path:
        """Not decimated, as Slicer exports a segment by default."""
        if not (path := self.directory / "skull.stl").exists():
            surface = extract_isosurface(
                load_validation_case("skullfix", 76)[0].crop_to_foreground()
            )
            write_mesh(path, smooth_mesh(surface, 0.1, 15))
        return path

    def get_skull_paths(self, count: int) -> list[Path]:
        cases = list(product(SITES["skullfix"][1], SKULLBREAK_SITES))[:count]
        return [self.get_bone_path(site, number) for number, site in cases]

    def get_scan_paths(self, count: int) -> list[Path]:
        """Return `count` different scans, simulated at full augmentation strength."""
        paths = [self.directory / f"simulated/scans/{seed:03}.ply" for seed in range(count)]
        if not paths[-1].exists():
            simulate_cohort(self.directory / "simulated", count)
        return paths

    @cached_property
    def _dense_mesh(self) -> trimesh.Trimesh:
        scan = read_mesh(self.cohort_directory / "scans/08_control.ply")
        dense = trimesh.Trimesh(scan.vertices, scan.triangles, process=False)
        dense = dense.subdivide().subdivide()
        return dense.subdivide(np.arange((2_000_002 - len(dense.faces)) // 3))

    def get_dense_scan_path(self, file_type: str) -> Path:
        """Return a scan of two million triangles, in trimesh's `file_type`."""
        if not (path := self.directory / f"dense.{file_type}.{file_type[:3]}").exists():
            self._dense_mesh.export(path, file_type)
        return path

    def get_ct_path(self, slice_count: int) -> Path:
        """The real CT with a hole in it, on 512 x 512 pixels."""
        if not (path := self.directory / f"ct_{slice_count}.nrrd").exists():
            ct, shape_kji = create_defective_ct()[0], (slice_count, 512, 512)
            strides_ijk = np.divide(ct.array_kji.shape, shape_kji)[::-1]
            grid = Grid(shape_kji, ct.ijk_to_mm @ build_affine(np.diag(strides_ijk)))
            header = {
                "space": "left-posterior-superior",
                "space directions": grid.ijk_to_mm[:3, :3].T,
                "space origin": grid.ijk_to_mm[:3, 3],
                "encoding": "raw",
            }
            hu_kji = resample_volume(ct, grid, -1000).array_kji.astype(np.int16)
            nrrd.write(str(path), hu_kji, header, index_order="C")
        return path

    def get_dicom_directory(self, slice_count: int) -> Path:
        """The same CT, as uncompressed DICOM."""
        sys.path.append(str(Path(__file__).parents[1] / "Testing/support"))
        from dicom_series import write_series

        if not (directory := self.directory / f"dicom_{slice_count}").exists():
            write_series(directory, read_volume(self.get_ct_path(slice_count)))
        return directory
