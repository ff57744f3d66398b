"""The outline of a label: its text and its orientation mark, in units of the capitals' height."""

from dataclasses import dataclass
from functools import cache
from pathlib import Path

import numpy as np
from PIL import Image, ImageDraw, ImageFont
from scipy import ndimage

ARROW = "\N{UPWARDS ARROW}"
_PIXELS_PER_UNIT = 40
_CAPITAL_HEIGHT_EM = 0.729
_CHARACTER_PITCH, _ARROW_PITCH, _LINE_PITCH = 0.92, 1.5, 1.5
_ARROW_OUTLINE = np.array(
    [(0, 0.7), (0.45, 0.1), (0.12, 0.1), (0.12, -0.7), (-0.12, -0.7), (-0.12, 0.1), (-0.45, 0.1)]
)


def build_rotation_2d(angle_rad: float) -> np.ndarray:
    cosine, sine = np.cos(angle_rad), np.sin(angle_rad)
    return np.array([[cosine, -sine], [sine, cosine]])


@cache
def _load_font() -> ImageFont.FreeTypeFont:
    """This font tells 0 from O, and 1 from I and l."""
    import matplotlib

    path = Path(matplotlib.get_data_path(), "fonts/ttf/DejaVuSansMono-Bold.ttf")
    return ImageFont.truetype(path, _PIXELS_PER_UNIT / _CAPITAL_HEIGHT_EM)


def _list_pitches(line: str) -> np.ndarray:
    return np.array([_ARROW_PITCH if each == ARROW else _CHARACTER_PITCH for each in line])


@dataclass(frozen=True)
class Layout:
    lines: tuple[str, ...]

    @property
    def size(self) -> np.ndarray:
        """The width and the height."""
        width = max(_list_pitches(line).sum() for line in self.lines)
        return np.array([width, _LINE_PITCH * len(self.lines)])

    def draw(self, arrow_angle_rad: float) -> "Lettering":
        """Draw the centred lines. The arrow is rotated anticlockwise from upright."""
        size_px = np.ceil((self.size + 1) * _PIXELS_PER_UNIT).astype(int)
        image = Image.new("L", tuple(size_px.tolist()))
        canvas = ImageDraw.Draw(image)

        def to_pixels(points: np.ndarray) -> list[float]:
            return (points * (_PIXELS_PER_UNIT, -_PIXELS_PER_UNIT) + size_px / 2).ravel().tolist()

        for index, line in enumerate(self.lines):
            pitches, y = _list_pitches(line), _LINE_PITCH * ((len(self.lines) - 1) / 2 - index)
            for character, x in zip(
                line, pitches.cumsum() - (pitches + pitches.sum()) / 2, strict=True
            ):
                if character == ARROW:
                    outline = _ARROW_OUTLINE @ build_rotation_2d(arrow_angle_rad).T + (x, y)
                    canvas.polygon(to_pixels(outline), 255)
                else:
                    left, top = to_pixels(np.array([x, y - 0.5]))
                    canvas.text((left, top), character, 255, _load_font(), "ms")
        is_ink = np.asarray(image)[::-1].T > 127
        distances_px = np.where(
            is_ink,
            ndimage.distance_transform_edt(is_ink) - 0.5,
            0.5 - ndimage.distance_transform_edt(~is_ink),
        )
        return Lettering(distances_px / _PIXELS_PER_UNIT)


@dataclass(frozen=True)
class Lettering:
    signed_distances: np.ndarray
    """(X, Y) pixels about the origin, rightwards and upwards; positive inside the strokes."""

    def interpolate(self, points: np.ndarray) -> np.ndarray:
        """Return the signed distance of (N, 2) `points` from the outline."""
        pixels = points * _PIXELS_PER_UNIT + (np.array(self.signed_distances.shape) - 1) / 2
        return ndimage.map_coordinates(self.signed_distances, pixels.T, order=1, mode="nearest")


def list_layouts(text: str, mark: str) -> list[Layout]:
    """Return the arrangements of `text` and `mark`, in order of preference."""
    layouts = [Layout((mark, text)), Layout((f"{text} {mark}",))]
    if breaks := [index + 1 for index, each in enumerate(text[:-1]) if not each.isalnum()]:
        index = min(breaks, key=lambda index: abs(2 * index - len(text)))
        layouts.append(Layout((mark, text[:index].rstrip(), text[index:].strip())))
    return layouts
