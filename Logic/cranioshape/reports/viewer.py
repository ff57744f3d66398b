"""The data of a page's 3D view, which `pages/viewer.js` draws."""

import base64
import hashlib
import zlib
from collections.abc import Collection, Sequence
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from cranioshape.reports.layers import STANDARD_VIEWS, Layer, compute_view_bounds
from cranioshape.reports.page import PAGES_DIRECTORY

_STEPS_PER_WIDTH = 2**14


def _encode_integers(values: np.ndarray) -> str:
    """Deflate the differences of successive values, as little-endian int32 in byte planes."""
    differences = np.diff(np.rint(values).ravel(), prepend=0).astype("<i4")
    planes = differences.view(np.uint8).reshape(-1, 4).T
    return base64.b64encode(zlib.compress(planes.tobytes(), 3)).decode()


def build_viewer(
    layers: Sequence[Layer], direction: ArrayLike, hidden_names: Collection[str] = ()
) -> dict[str, Any]:
    """Return what `pages/viewer.html` needs, to show `layers` from `direction` at first."""
    centre_mm, width_mm = compute_view_bounds([layer.mesh for layer in layers])
    script = (PAGES_DIRECTORY / "viewer.js").read_text(encoding="utf-8")
    scene = {
        "width": _STEPS_PER_WIDTH,
        "direction": np.asarray(direction, float).tolist(),
        "layers": [
            {
                "rgb": layer.rgb,
                "vertices": _encode_integers(
                    (layer.mesh.vertices - centre_mm).T * (_STEPS_PER_WIDTH / width_mm)
                ),
                "triangles": _encode_integers(layer.mesh.triangles),
                "shades": _encode_integers(255 * layer.shades),
            }
            for layer in layers
        ],
    }
    return {
        "scene": scene,
        "toggles": [(layer.name, layer.name not in hidden_names) for layer in layers],
        "views": STANDARD_VIEWS,
        "script": script,
        "script_hash": base64.b64encode(hashlib.sha256(script.encode()).digest()).decode(),
    }
