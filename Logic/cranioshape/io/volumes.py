"""NRRD, NIfTI and MetaImage volumes, with their full affine in LPS millimetres."""

import math
import struct
import zlib
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any, BinaryIO

import nrrd
import numpy as np

from cranioshape.geometry.volume import Volume
from cranioshape.io.annotated import AnnotatedVolume
from cranioshape.io.files import get_suffix, wrap_read_errors
from cranioshape.io.limits import require_within_limit
from cranioshape.io.volume_geometry import HeaderGeometry, build_volume
from cranioshape.io.volume_headers import (
    parse_metaimage_geometry,
    parse_nifti_geometry,
    parse_nrrd_geometry,
)
from cranioshape.schema.errors import InputError
from cranioshape.schema.settings import NO_STATED_GEOMETRY, StatedGeometry

_METAIMAGE_HEADER_BYTES = 2**18
_GZIP_HEADER = bytes([0x1F, 0x8B, 8, 0, 0, 0, 0, 0, 0, 0xFF])


def _require_3d(shape: tuple[int, ...]) -> None:
    if len(shape) != 3:
        raise InputError(
            f"has {len(shape)} dimensions, not 3; export the bone alone as a label map"
        )
    require_within_limit(math.prod(shape), "voxels")


def read_nrrd_header(path: Path) -> dict[str, Any]:
    # Given bytes, pynrrd drops every letter outside ASCII, which segments' names may have.
    with path.open("rb") as file:
        header = nrrd.read_header(line.decode(errors="replace") for line in file)
    require_within_limit(math.prod(header["sizes"].tolist()), "voxels")
    return header


def build_nrrd_volume(
    array_kji: np.ndarray, header: dict[str, Any], stated: StatedGeometry
) -> AnnotatedVolume:
    _require_3d(array_kji.shape)
    return build_volume(array_kji, parse_nrrd_geometry(header), stated)


def _read_nrrd(path: Path) -> tuple[np.ndarray, HeaderGeometry]:
    header = read_nrrd_header(path)
    _require_3d(tuple(header["sizes"].tolist()))
    return nrrd.read(str(path), index_order="C")[0], parse_nrrd_geometry(header)


def _read_nifti(path: Path) -> tuple[np.ndarray, HeaderGeometry]:
    import nibabel

    image: Any = nibabel.load(path, mmap=False)
    shape = (*image.shape[:3], *(size for size in image.shape[3:] if size > 1))
    _require_3d(shape)
    with nibabel.openers.ImageOpener(str(path)) as file:
        header = image.header_class.from_fileobj(file, check=False)
    is_scaled = (image.dataobj.slope, image.dataobj.inter) != (1, 0)
    values = np.asarray(image.dataobj, np.float32 if is_scaled else None)
    return values.reshape(shape, order="F").T, parse_nifti_geometry(header)


def _read_metaimage(path: Path) -> tuple[np.ndarray, HeaderGeometry]:
    import SimpleITK

    reader = SimpleITK.ImageFileReader()
    reader.SetFileName(str(path))
    reader.ReadImageInformation()
    _require_3d(reader.GetSize())
    with path.open("rb") as file:
        geometry = parse_metaimage_geometry(file.read(_METAIMAGE_HEADER_BYTES), reader)
    array_kji = SimpleITK.GetArrayFromImage(reader.Execute())
    _require_3d(array_kji.shape)
    return array_kji, geometry


_READERS = {
    ".nrrd": _read_nrrd,
    ".seg.nrrd": _read_nrrd,
    ".nhdr": _read_nrrd,
    ".nii": _read_nifti,
    ".nii.gz": _read_nifti,
    ".mha": _read_metaimage,
    ".mhd": _read_metaimage,
}
VOLUME_SUFFIXES = tuple(_READERS)


def read_volume(path: Path, stated: StatedGeometry = NO_STATED_GEOMETRY) -> AnnotatedVolume:
    with wrap_read_errors(path, "volume", VOLUME_SUFFIXES):
        return build_volume(*_READERS[get_suffix(path)](path), stated)


def _write_gzip_slices(file: BinaryIO, slices: Iterable[np.ndarray]) -> None:
    """Write one gzip member. Slices are compressed independently, so empty ones share a block."""
    compressor = zlib.compressobj(1, wbits=-zlib.MAX_WBITS, strategy=zlib.Z_RLE)
    checksum, byte_count, empty_block = 0, 0, b""
    file.write(_GZIP_HEADER)
    for values in slices:
        is_empty = not values.any()
        if is_empty and empty_block:
            block = empty_block
        else:
            block = compressor.compress(values.data) + compressor.flush(zlib.Z_FULL_FLUSH)
            empty_block = block if is_empty else empty_block
        file.write(block)
        checksum, byte_count = zlib.crc32(values.data, checksum), byte_count + values.nbytes
    file.write(compressor.flush() + struct.pack("<II", checksum, byte_count % 2**32))


def write_label_layers(
    path: Path, layers_lps: Sequence[Volume], fields: Mapping[str, str] | None = None
) -> None:
    """Write label maps on one grid as NRRD, the one format that keeps a sheared grid in Slicer.

    pynrrd would copy the whole array, and compress every empty slice.

    Args:
        fields: Key-value pairs for the header.
    """
    grid, is_layered = layers_lps[0].grid, len(layers_lps) > 1
    header = {
        "type": "uint8",
        "dimension": 3 + is_layered,
        "space": "left-posterior-superior",
        "sizes": " ".join(map(str, (len(layers_lps),) * is_layered + grid.shape_kji[::-1])),
        "space directions": "none " * is_layered + nrrd.format_matrix(grid.ijk_to_mm[:3, :3].T),
        "kinds": "list " * is_layered + "domain domain domain",
        "encoding": "gzip",
        "space origin": nrrd.format_vector(grid.ijk_to_mm[:3, 3]),
    }
    lines = ["NRRD0005", *(f"{key}: {value}" for key, value in header.items())]
    lines += [f"{key}:={value}" for key, value in (fields or {}).items()]
    slices = zip(*(layer.array_kji for layer in layers_lps), strict=True)
    with path.open("wb") as file:
        file.write("\n".join([*lines, "", ""]).encode())
        _write_gzip_slices(file, (np.stack(each, -1).astype(np.uint8, "C") for each in slices))


def write_mask(path: Path, mask_lps: Volume) -> None:
    write_label_layers(path, [mask_lps])
