"""A model's study and fits as text, which a scene saves. Every other result derives from them."""

import base64
import io
import zipfile
from pathlib import Path

from cranioshape.schema.errors import InputError
from cranioshape.storage.record import RECORD_FILE
from cranioshape.storage.staging import list_outputs

_SOURCE_PATTERNS = ("study.json", "subjects.csv", "template.*", "*.safetensors", "fits/*.npz")


def pack_model(directory: Path) -> str:
    """Return a ZIP file in Base64. It omits the files that no run wrote into `directory`."""
    outputs, buffer = list_outputs(directory), io.BytesIO()
    paths = [path for pattern in _SOURCE_PATTERNS for path in sorted(directory.glob(pattern))]
    with zipfile.ZipFile(buffer, "w", strict_timestamps=False) as archive:
        for path in (*paths, *directory.glob(RECORD_FILE)):
            if path in outputs or not outputs:
                archive.write(path, path.relative_to(directory).as_posix())
    return base64.b64encode(buffer.getbuffer()).decode()


def unpack_model(archive_text: str, directory: Path) -> None:
    try:
        with zipfile.ZipFile(io.BytesIO(base64.b64decode(archive_text))) as archive:
            archive.extractall(directory)
    except (ValueError, zipfile.BadZipFile) as error:
        raise InputError("The scene's copy of the model is damaged. Open the model.") from error
