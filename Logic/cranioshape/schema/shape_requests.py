"""What the TRACE module requests from the worker, and the views that it receives."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING

from cranioshape.schema.flags import Usage
from cranioshape.schema.requests import Request
from cranioshape.schema.settings import Analysis
from cranioshape.schema.shape_settings import (
    ExportSettings,
    MeasureSettings,
    ModelSettings,
    RebuildSettings,
    ScoreSettings,
)
from cranioshape.schema.table_format import TableFormat, TableSummary

if TYPE_CHECKING:
    import numpy as np

    from cranioshape.geometry.mesh import Mesh
    from cranioshape.geometry.volume import Volume

SCENE_SCANS_DIRECTORY = "CranioShape-scene-scans"
"""During a request, the worker writes each node that it needs to `HASH/NAME.SUFFIX` in here."""
ACCEPTED, BARE, CORRECTED = "accepted", "bare", "corrected"

type TableColumns = dict[str, np.ndarray | list[str]]


@dataclass(frozen=True)
class SubjectSummary:
    name: str
    usage: Usage
    reason: str
    """Why the subject is unused; otherwise empty."""
    fit_error_mm: float | None
    is_flagged: bool
    """Whether it is unused although the user has not excluded it."""
    review: tuple[str, ...] = ()
    """Any of `CORRECTED`, `BARE` and `ACCEPTED`."""
    scan_path: str = ""


@dataclass(frozen=True)
class TrendSummary:
    """A regression of shape on `predictor`, whose values the three numbers describe."""

    predictor: str
    minimum: float
    mean: float
    maximum: float
    caption: str


@dataclass(frozen=True)
class ShapeView:
    mean_mm: "Mesh"
    modes_mm: "np.ndarray"
    """(M, V, 3): the displacements of the first modes, at one standard deviation."""
    explained_variance_ratios: "np.ndarray"
    differences_mm: "dict[str, np.ndarray]"
    """(V,) by label: each group difference or trend, followed by its significant part."""
    comparison_captions: dict[str, str]
    """The result of the test, by the labels of `differences_mm` and of untested comparisons."""
    template_indices: "np.ndarray"
    """(V,): the template's vertex for each of `mean_mm`."""
    group_means_mm: "dict[str, np.ndarray]"
    """(V, 3) by group."""
    trends: tuple[TrendSummary, ...]
    trend_coefficients_mm: "tuple[np.ndarray, ...]"
    """(2, V, 3) for each of `trends`: the shape at the predictor's mean, and its slope."""


@dataclass(frozen=True)
class ModelView:
    directory: Path
    revision: str
    """A hash of the results, by which later requests detect that they have changed."""
    archive: str
    """The sources of the model as text, from which `RestoreModel` writes it again."""
    analysis: Analysis
    backbone: str
    refine: bool
    notes: tuple[str, ...]
    subjects: tuple[SubjectSummary, ...]
    """Flagged subjects first, and then by decreasing fit error."""
    groups: tuple[str, ...]
    """The group of each of `subjects`; empty for none."""
    table: TableColumns
    """The columns of subjects.csv, in the order of `subjects`."""
    shape: ShapeView | None
    """None if no subject is modelled."""
    scores: "np.ndarray"
    """(N, M) for `subjects` and all modes; NaN for an unused subject."""
    quality: "dict[str, np.ndarray]"
    """The columns of quality.csv; empty for a model of fewer than three people."""
    statistics: TableColumns
    """Those of statistics.csv; empty if nothing was tested."""
    classification: TableColumns
    """Those of classification.csv; empty if the model has no classifier."""
    has_only_given_scans: bool = False
    """Whether the request's `scans` include every subject's."""


@dataclass(frozen=True)
class FitView:
    mesh: "Mesh"
    maps: "dict[str, np.ndarray]"
    template_to_scan: "np.ndarray"
    landmarks: "dict[str, np.ndarray]"
    is_scan_off_fit: "np.ndarray | None"
    """For each vertex of the scan, whether it is far enough from the fit to be drawn beside it."""
    vertex_states: "np.ndarray"
    stage_vertices: "np.ndarray"
    """(S, V, 3): the template after TRACE's global alignment and after each deformation stage."""
    control_indices: "np.ndarray"
    mm_per_unit: float


@dataclass(frozen=True)
class SubjectView:
    """One subject, in its scan's coordinates."""

    row: dict[str, str]
    """Its row of subjects.csv."""
    scan: "Mesh | None" = None
    scan_error: str = ""
    """Why `scan` is None."""
    fit: FitView | None = None
    review: tuple[str, ...] = ()
    corrections: "dict[str, np.ndarray]" = field(default_factory=dict)


@dataclass(frozen=True)
class GalleryView:
    """Every fit in the fitting frame, on one topology."""

    names: tuple[str, ...]
    vertices_mm: "np.ndarray"
    """(N, V, 3)."""
    triangles: "np.ndarray"
    errors_mm: "np.ndarray"
    """(N, V)."""


@dataclass(frozen=True)
class TextureView:
    mesh: "Mesh | None"
    """In the scan's coordinates; None if the scan has no colours."""
    colours_rgb: "np.ndarray"
    """(V, 3) bytes."""


@dataclass(frozen=True)
class ScoreView:
    subject: SubjectView
    """The last of the scored scans."""
    report: Path
    report_html: str
    problems: tuple[str, ...]


@dataclass(frozen=True)
class SceneLandmarks:
    """A point list from the scene, which the worker writes to the `path` in a job's settings."""

    path: Path
    points_lps: "dict[str, np.ndarray]"


type SceneScans = tuple[tuple[Path, "Mesh | Volume"], ...]
"""Nodes' content, each with the path at which it exists for the duration of one request."""


@dataclass(frozen=True)
class Review:
    """Changes to what a reviewer has stated about one fit. None keeps the stored value."""

    points_lps: "dict[str, np.ndarray]" = field(default_factory=dict)
    """Corrections by label, which are added to the stored ones."""
    vertex_points_lps: "dict[int, np.ndarray]" = field(default_factory=dict)
    """Further corrections, by the template's vertex index."""
    clears_corrections: bool = False
    is_accepted: bool | None = None
    is_bare: bool | None = None


@dataclass(frozen=True)
class BuildModel(Request[ModelView]):
    settings: ModelSettings
    scene_scans: SceneScans = ()
    scene_landmarks: SceneLandmarks | None = None


@dataclass(frozen=True)
class UpdateModel(Request[ModelView]):
    """Run `build` on the model in `directory`. An edited scan replaces its subject."""

    build: BuildModel
    directory: Path
    revision: str
    refits_all: bool
    """Whether the fitter has changed, so that the stored subjects' scans are needed too."""
    drops_other_subjects: bool
    """Whether to drop every subject whose scan `build` does not give."""
    backup_directory: Path | None
    """The output directory if any subject is dropped or replaced, so that `directory` is kept."""


@dataclass(frozen=True)
class OpenModel(Request[ModelView]):
    directory: Path


@dataclass(frozen=True)
class RestoreModel(Request[ModelView]):
    archive: str
    output_directory: Path
    scene_scans_directory: Path
    """Where `SCENE_SCANS_DIRECTORY` is on this computer."""


@dataclass(frozen=True)
class RebuildModel(Request[ModelView]):
    settings: RebuildSettings
    revision: str
    scene_scans: SceneScans = ()
    reviews: dict[str, Review] = field(default_factory=dict)
    """By subject name."""


@dataclass(frozen=True)
class SaveModel(Request[None]):
    directory: Path
    revision: str
    output_directory: Path


@dataclass(frozen=True)
class ExportModel(Request[Path]):
    """The result is the export's report."""

    settings: ExportSettings
    revision: str


@dataclass(frozen=True)
class LoadSubject(Request[SubjectView]):
    directory: Path
    revision: str
    name: str
    scene_scans: SceneScans = ()


@dataclass(frozen=True)
class LoadGallery(Request[GalleryView]):
    directory: Path
    revision: str


@dataclass(frozen=True)
class LoadTexture(Request[TextureView]):
    scan_path: Path


@dataclass(frozen=True)
class ScoreScans(Request[ScoreView]):
    settings: ScoreSettings | MeasureSettings
    """With `MeasureSettings`, the scans are only measured."""
    revision: str
    """Of the model that the module shows. Empty if that is not involved."""
    scene_scans: SceneScans = ()
    review: Review = Review()
    """Of the last scan."""


@dataclass(frozen=True)
class SummarizeTable(Request[TableSummary]):
    path: Path
    scans: tuple[Path, ...]
    subject_names: tuple[str, ...]
    """The subjects that the table may describe beside `scans`."""
    table_format: TableFormat
    model_directory: Path | None
