"""The settings and results that the TRACE module saves in a scene."""

import csv
from collections.abc import Iterable
from dataclasses import dataclass, field

from cranioshape.schema.module_state import ModuleSettings
from cranioshape.schema.settings import DEFAULT_BACKBONE, REGIONS
from cranioshape.schema.shape_requests import SubjectSummary, TrendSummary
from cranioshape.schema.visit_regions import UNCHANGED_REGION

SCORE_STAGE = "score"
MODE_SLIDERS = tuple(f"mode_{number}" for number in range(1, 7))
# Scenes store the texts of combo boxes, so changing one needs a migration.
NOT_GIVEN = "not given"
MODEL_MEAN = "Mean of the model"
DISPLACEMENT_MAP = "Displacement from the mean"
MAP_TITLES = {
    "error_mm": "Fit error (mm)",
    "deviation_mm": "Deviation (mm)",
    "deviation_sd": "Deviation (SD)",
    "severity_sd": "Severity (SD)",
    "change_mm": "Change (mm)",
    "change_beyond_growth_mm": "Change beyond growth (mm)",
    "growth_mm": "Growth (mm)",
    "alignment_region": "Region of the alignment",
    "asymmetry_mm": "Asymmetry (mm)",
    "state": "Vertex state",
}
FINAL_FIT = "Final fit"
VIEW_DIRECTIONS_LPS = {
    "Oblique": (0.8, -1.0, 0.2),
    "Front": (0.0, -1.0, 0.0),
    "Left": (1.0, 0.0, 0.0),
    "Back": (0.0, 1.0, 0.0),
    "Right": (-1.0, 0.0, 0.0),
    "Top": (0.0, -0.01, 1.0),
}


def get_map_title(array_name: str) -> str | None:
    """Return None for a point array of a fit that is no map."""
    if array_name not in MAP_TITLES and array_name.startswith("severity_"):
        return f"Severity as {array_name.removeprefix('severity_')} (SD)"
    return MAP_TITLES.get(array_name)


def parse_column_list(text: str) -> tuple[str, ...]:
    """Split `text` at commas. As in a CSV file, quotes protect a comma within a name."""
    names = next(csv.reader([text.replace("\n", " ")], skipinitialspace=True))
    return tuple(filter(None, map(str.strip, names)))


def format_column_list(names: Iterable[str]) -> str:
    """Invert `parse_column_list`."""
    quoted = ('"{}"'.format(n.replace('"', '""')) if {",", '"'} & set(n) else n for n in names)
    return ", ".join(quoted)


@dataclass(frozen=True)
class TraceSettings(ModuleSettings):
    scans_directory: str = ""
    covariates: str = ""
    encoding: str = ""
    column_roles: tuple[tuple[str, str], ...] = ()
    output_directory: str = ""
    backbone: str = DEFAULT_BACKBONE
    weights: str = ""
    adapt_steps: int = 0
    refine: bool = True

    exclude: tuple[str, ...] = ()
    region: str = REGIONS[0]
    keep_size: bool = True
    reference: str = ""
    compare: str = ""
    predictors: str = ""
    """Like `adjust`, the text of `format_column_list`."""
    adjust: str = ""
    unit: str = ""
    mirror: bool = False
    faces: bool = False
    names: bool = False

    new_scan: str = ""
    earlier_scan: str = ""
    age_months: float = -1.0
    """Negative if it is not given."""
    earlier_age_months: float = -1.0
    sex: str = NOT_GIVEN
    side: str = NOT_GIVEN
    align_on: str = UNCHANGED_REGION
    reference_model: str = ""
    """The directory of a model or an export, which replaces the shown model for a score."""

    mode_1: float = 0.0
    mode_2: float = 0.0
    mode_3: float = 0.0
    mode_4: float = 0.0
    mode_5: float = 0.0
    mode_6: float = 0.0
    base_shape: str = MODEL_MEAN
    """The title of the shape that the modes deform: a mean, or a regression's prediction."""
    predictor_value: float = 0.0
    shape_map: str = DISPLACEMENT_MAP
    selected_mode: int = 1
    """The number of the mode that is animated, or shown side by side."""
    side_by_side: bool = False
    arrows: bool = False
    view_direction: str = "Oblique"
    """Of the heads that are side by side or in the gallery."""
    plot_x_mode: int = 1
    plot_y_mode: int = 2

    subject_map: str = MAP_TITLES["error_mm"]
    fit_stage: str = FINAL_FIT
    control_points: bool = False
    texture: bool = False

    @property
    def mode_scores(self) -> tuple[float, ...]:
        return (self.mode_1, self.mode_2, self.mode_3, self.mode_4, self.mode_5, self.mode_6)


@dataclass(frozen=True)
class TraceResults:
    model_directory: str = ""
    """Empty if no model is shown."""
    revision: str = ""
    is_read_only: bool = False
    """Whether the user opened or saved `model_directory`, which a rebuild must then not change."""
    source_id: str = ""
    """Identifies the scans and template that the model was built from; empty if unknown."""
    has_only_selected_scans: bool = False
    """Whether the scans that were selected at the last build included every subject's."""
    summary: str = ""
    subjects: tuple[SubjectSummary, ...] = ()
    explained_variance_ratios: tuple[float, ...] = ()
    difference_labels: tuple[str, ...] = ()
    comparison_captions: dict[str, str] = field(default_factory=dict)
    group_labels: tuple[str, ...] = ()
    """The groups that have a mean shape."""
    trends: tuple[TrendSummary, ...] = ()
    landmark_indices: dict[str, int] = field(default_factory=dict)
    """The template's vertex for each landmark that the user added to the mean shape."""

    selected_subject: str = ""
    caption: str = ""
    """Of the selected subject, or else of the scored scan."""
    scan_path: str = ""
    review: tuple[str, ...] = ()
    corrections: dict[str, list[float]] = field(default_factory=dict)
    fitted_landmarks: dict[str, list[float]] = field(default_factory=dict)
    initial_landmarks: dict[str, list[float]] = field(default_factory=dict)
    """The positions of the editable landmarks before the user dragged any."""

    scan_stage: str = SCORE_STAGE
    """The stage that produced the results of the new scan, which the fields below hold."""
    score_report: str = ""
    scored_scan_hash: str = ""
    """Identifies the scan to which `score_review` and `score_corrections` belong."""
    score_review: tuple[str, ...] = ()
    score_corrections: dict[str, list[float]] = field(default_factory=dict)
