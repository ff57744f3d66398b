"""Self-contained pages: pictures are embedded, and everything that users named is escaped."""

import base64
import io
from pathlib import Path
from typing import Any

import jinja2
import numpy as np
from PIL import Image

import cranioshape
from cranioshape.reports.colours import COLOUR_MAPS

REPORT_FORMAT = 1
"""Of the pages and of report.json."""
PAGES_DIRECTORY = Path(__file__).parent / "pages"


def encode_images(*images: np.ndarray) -> str:
    """Return `images` side by side, as the data URL of a JPEG."""
    buffer = io.BytesIO()
    Image.fromarray(np.hstack(images)).save(buffer, "JPEG", quality=88)
    return "data:image/jpeg;base64," + base64.b64encode(buffer.getvalue()).decode()


def render_page(template_name: str, **content: Any) -> str:
    environment = jinja2.Environment(
        loader=jinja2.FileSystemLoader(PAGES_DIRECTORY),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
    )
    return environment.get_template(template_name).render(
        content, version=cranioshape.__version__, format_version=REPORT_FORMAT, ramps=COLOUR_MAPS
    )
