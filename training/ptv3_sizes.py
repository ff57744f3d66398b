"""Point Transformer V3 at the sizes of MedPCFM's Table 4, or with reduced widths for a CPU."""

from typing import Any

SIZES: dict[str, dict[str, Any]] = {
    "small": {
        "widths": [24, 48, 96, 192, 320], "depths": [2, 2, 2, 4, 2], "heads": [2, 2, 4, 8, 10],
        "decoder_widths": [48, 48, 96, 192], "decoder_depths": [2] * 4,
        "decoder_heads": [2, 2, 4, 8], "patch_size": 768, "curves": 2,
    },
    "base": {
        "widths": [32, 64, 128, 256, 512], "depths": [2, 2, 2, 6, 2], "heads": [2, 4, 8, 16, 32],
        "decoder_widths": [64, 64, 128, 256], "decoder_depths": [2] * 4,
        "decoder_heads": [4, 4, 8, 16], "patch_size": 1024, "curves": 4,
    },
    "large": {
        "widths": [64, 128, 256, 512, 1024], "depths": [6, 6, 6, 10, 6],
        "heads": [4, 8, 16, 32, 32], "decoder_widths": [128, 128, 256, 512],
        "decoder_depths": [6] * 4, "decoder_heads": [8, 8, 16, 16], "patch_size": 2048, "curves": 4,
    },
}  # fmt: skip


def build_ptv3_settings(size: str, voxel_size: float, width_divisor: int = 1) -> dict[str, Any]:
    published: dict[str, Any] = SIZES[size] | {"voxel": voxel_size, "depth": 9}
    if width_divisor == 1:
        return published | {"drop_path": 0.1}
    reduced = {"patch_size": published["patch_size"] // 4}
    for prefix in ("", "decoder_"):
        reduced[f"{prefix}widths"] = [
            16 * max(1, -(-width // (16 * width_divisor))) for width in published[f"{prefix}widths"]
        ]
        reduced[f"{prefix}depths"] = [depth // 2 for depth in published[f"{prefix}depths"]]
        reduced[f"{prefix}heads"] = None
    return published | reduced
