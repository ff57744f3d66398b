"""The data set sizes, network sizes and training schedules of each budget."""

from dataclasses import dataclass, replace
from typing import Any

from cranioshape.geometry.poisson import PUBLISHED_LEVELS, QUICK_LEVELS, Levels
from cranioshape.learning.loop import Schedule
from training.experiment import serialize_schedule
from training.ptv3_sizes import build_ptv3_settings

_HEAD_WIDTHS = {"small": 384, "base": 512, "large": 1024}
_BATCH_SIZES = {"small": 32, "base": 16, "large": 8}


@dataclass(frozen=True)
class TrainingProtocol:
    schedule: Schedule
    batch_size: int
    epoch_count: int | None = None


def create_published_protocol(
    learning_rate: float, batch_size: int, epoch_count: int, is_generative: bool = False
) -> TrainingProtocol:
    schedule = Schedule(
        learning_rate=learning_rate,
        weight_decay=1e-4,
        warm_up_steps=2000 if is_generative else 1,
        decay_fraction=0,
        uses_muon=False,
        average_decay=0.999 if is_generative else None,
        checkpoint_every_s=900,  # the largest network's checkpoint takes 7.5 GB
    )
    return TrainingProtocol(schedule, batch_size, epoch_count)


@dataclass(frozen=True)
class NetworkSpec:
    """The backbone, size and input size of a point network."""

    backbone: str
    size: str
    point_count: int

    @property
    def generative_protocol(self) -> TrainingProtocol:
        if self.backbone == "pvcnn":
            return create_published_protocol(2e-4, 8, 15_000, is_generative=True)
        return create_published_protocol(1e-4, _BATCH_SIZES[self.size], 15_000, is_generative=True)

    @property
    def deterministic_protocol(self) -> TrainingProtocol:
        batch_size = _BATCH_SIZES[self.size] if self.point_count <= 2048 else 8
        return create_published_protocol(1e-4 if self.size == "large" else 3e-4, batch_size, 10_000)


@dataclass(frozen=True)
class Budget:
    """The defaults are the published protocol."""

    schedule: Schedule = Schedule()  # noqa: RUF009
    """Used whole if `width_divisor` exceeds 1; otherwise only its limits, batches and seed."""
    max_bone_count: int | None = None
    """Of each anatomy, to simulate defects on."""
    defects_per_bone: int = 8
    max_scored_count: int | None = None
    """Of each data set."""
    point_counts: tuple[int, ...] = (2048, 16_384, 32_768)
    """Of the ablation studies. A generative method uses a tenth of them for the missing bone."""
    point_count: int = 16_384
    sizes: tuple[str, ...] = ("small", "base", "large")
    width_divisor: int = 1
    pooling_stride: int = 1
    """Voxel methods read the anatomy's 1.5 mm grid at this stride."""
    simulated_spacing_mm: float = 0.5
    """The voxel spacing of a simulated defect, or of a case that is read from meshes."""
    scoring_stride: int = 1
    time_points: tuple[int, ...] = (1, 5, 20, 40)
    diffusion_steps: tuple[int, ...] = (1, 50, 100, 1000)
    """The study uses all of these and of `time_points`; the main table uses the last of each."""
    resamplings: tuple[int, ...] = (1, 8, 32, 128)
    meshing_levels: Levels = PUBLISHED_LEVELS
    has_ablations: bool = True

    def serialize(self) -> dict[str, Any]:
        """Return the `budget` entry of protocol.json, whose keys and their order are fixed."""
        return {
            "schedule": serialize_schedule(self.schedule),
            "most_bones": self.max_bone_count,
            "defects_per_bone": self.defects_per_bone,
            "most_scored": self.max_scored_count,
            "point_counts": self.point_counts,
            "points": self.point_count,
            "sizes": self.sizes,
            "narrowing": self.width_divisor,
            "pooling": self.pooling_stride,
            "simulated_mm": self.simulated_spacing_mm,
            "scoring_stride": self.scoring_stride,
            "time_points": self.time_points,
            "diffusion_steps": self.diffusion_steps,
            "resamplings": self.resamplings,
            "meshing": self.meshing_levels,
            "has_ablations": self.has_ablations,
        }

    def resolve_protocol(
        self, published: TrainingProtocol, time_fraction: float
    ) -> TrainingProtocol:
        budget_schedule = replace(self.schedule, seconds=time_fraction * self.schedule.seconds)
        if self.width_divisor > 1:
            return TrainingProtocol(budget_schedule, min(published.batch_size, 4))
        schedule = replace(
            published.schedule,
            steps=budget_schedule.steps,
            seconds=budget_schedule.seconds,
            batches=budget_schedule.batches,
            seed=budget_schedule.seed,
        )
        return replace(published, schedule=schedule)

    def build_network_settings(self, spec: NetworkSpec) -> dict[str, Any]:
        head_settings = {"head_width": _HEAD_WIDTHS[spec.size] // self.width_divisor}
        if spec.backbone == "ptv3":
            # About the spacing of the points on a skull, in the unit box.
            return head_settings | build_ptv3_settings(
                spec.size, 10 / spec.point_count**0.5, self.width_divisor
            )
        if self.width_divisor == 1:
            return {"head_width": 128}
        width = max(8, 32 // self.width_divisor)
        return head_settings | {
            "width": width,
            "resolution": 16,
            "neighbours": 16,
            "depths": [1] * 4,
        }

    def build_denoiser_settings(self, spec: NetworkSpec) -> dict[str, Any]:
        time_width = 64 // self.width_divisor if spec.backbone == "pvcnn" else 8
        return self.build_network_settings(spec) | {
            "backbone": spec.backbone,
            "time_width": time_width,
        }


BUDGETS = {
    "smoke": Budget(
        Schedule(steps=2), max_bone_count=2, defects_per_bone=1, max_scored_count=1,
        point_counts=(200, 400), point_count=400, sizes=("small", "base"), width_divisor=16,
        pooling_stride=4, simulated_spacing_mm=2.0, scoring_stride=4, time_points=(1, 3),
        diffusion_steps=(1, 3), resamplings=(1, 2), meshing_levels=((16, 3),),
    ),
    "small": Budget(
        Schedule(seconds=480), max_bone_count=40, defects_per_bone=5, max_scored_count=10,
        point_counts=(512, 1024, 2048), point_count=2048, width_divisor=4, pooling_stride=2,
        simulated_spacing_mm=1.0, time_points=(1, 5, 10, 20), diffusion_steps=(1, 10, 20, 50),
        resamplings=(1, 4, 16), scoring_stride=2, meshing_levels=QUICK_LEVELS, has_ablations=False,
    ),
    "paper": Budget(),
}  # fmt: skip
