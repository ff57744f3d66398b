"""The data set sizes, network sizes and training schedules of each budget."""

from dataclasses import dataclass
from typing import Any

from cranioshape.learning.loop import Schedule
from training.experiment import serialize_schedule

BATCH_SIZE = 4
SPLIT_SIZES = (151, 25, 25)


@dataclass(frozen=True)
class Budget:
    schedule: Schedule
    epoch_count: int | None = None
    max_scan_counts: tuple[int, int] | None = None
    """To train on, and to score in each data set."""
    point_count: int = 5000
    control_count: int = 2048
    target_count: int = 20_000
    """The number of points that represent a scan in the losses."""
    warp_vertex_stride: int = 1
    """The stride at which the warping loss subsamples the template's vertices."""
    width_divisor: int = 1
    """Divides the published widths."""
    has_ablations: bool = True
    scored_vertex_count: int = 10**9
    """The template is decimated to at most this many vertices for scoring."""

    def serialize(self) -> dict[str, Any]:
        """Return the `budget` entry of protocol.json, whose keys and their order are fixed."""
        return {
            "schedule": serialize_schedule(self.schedule),
            "epochs": self.epoch_count,
            "most_scans": self.max_scan_counts,
            "points": self.point_count,
            "controls": self.control_count,
            "targets": self.target_count,
            "warped_stride": self.warp_vertex_stride,
            "narrowing": self.width_divisor,
            "has_ablations": self.has_ablations,
        }

    def scale_widths(self, *published: int) -> list[int]:
        return [max(16, width // self.width_divisor) for width in published]


BUDGETS = {
    "smoke": Budget(Schedule(steps=3), None, (4, 3), 256, 64, 512, 100, 8, True, 256),
    "small": Budget(Schedule(seconds=480), None, None, 1024, 256, 4096, 24, 3, False),
    "paper": Budget(
        Schedule(learning_rate=1e-3, weight_decay=0, warm_up_steps=1, uses_muon=False),
        epoch_count=200,
    ),
}
