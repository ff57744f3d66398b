"""The worker's protocol. Slicer sends a `Request`; the worker replies with any number of
`Progress` messages, and then one `Success` or `Failure`.

Only dataclasses and enums that `schema` defines can cross. Their fields may hold paths, arrays,
meshes, grids and volumes too.
"""

from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from cranioshape.geometry.volume import Volume  # noqa: F401


@dataclass(frozen=True)
class Request[Result]:
    """Base class of requests. `worker.HANDLERS` names the function that returns the `Result`."""


@dataclass(frozen=True)
class Progress:
    label: str
    completed_count: int = 0
    total_count: int = 0
    """0 if unknown."""


@dataclass(frozen=True)
class Success:
    result: Any


@dataclass(frozen=True)
class Failure:
    message: str
    """One sentence for the user."""
    traceback: str


type Reply = Progress | Success | Failure


@dataclass(frozen=True)
class WriteDemoScans(Request[Path]):
    """Write simulated scans into a subdirectory of `parent_directory`, and return it."""

    parent_directory: Path


@dataclass(frozen=True)
class CreateDemoSkull(Request["Volume"]):
    """Return the mask of a skull with a defect."""
