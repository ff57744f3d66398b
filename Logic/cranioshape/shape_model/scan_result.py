"""The results of every stage for one scan."""

from dataclasses import dataclass, field

import numpy as np

from cranioshape.schema.flags import Usage
from cranioshape.shape_model.alignment import Alignment
from cranioshape.shape_model.classifier import Prediction
from cranioshape.shape_model.normative_model import Deviation
from cranioshape.shape_model.scan_analysis import ScanAnalysis
from cranioshape.shape_model.visit_change import VisitChange
from cranioshape.trace.fit import Fit


@dataclass(frozen=True)
class ScanResult:
    analysis: ScanAnalysis
    alignment: Alignment | None = None
    """None if the scan is neither modelled nor scored."""
    scores: np.ndarray = field(default_factory=lambda: np.zeros(0))
    """On the model's modes, in standard deviations."""
    deviation: Deviation | None = None
    """Only for a scan that is scored."""
    change: VisitChange | None = None
    prediction: Prediction | None = field(default=None, kw_only=True)
    """For a scan that the classifier learnt from, that of cross-validation."""
    is_measured: bool = field(default=False, kw_only=True)
    """Whether `measure` uses the scan, which involves no model."""
    earlier_visits: tuple[str, ...] = field(default=(), kw_only=True)
    """In `measure` and `score`: the same child's earlier scans in the run that gave this one."""
    code_number: int = field(default=0, kw_only=True)
    """The stored number of the scan's code in reports. If 0, its row's number is used."""

    @property
    def name(self) -> str:
        return self.analysis.name

    @property
    def usage(self) -> Usage:
        if self.alignment is None:
            return Usage.MEASURED if self.is_measured else Usage.UNUSED
        return Usage.SCORED if self.deviation else Usage.MODELLED

    def build_vertex_maps(self, fit: Fit) -> dict[str, np.ndarray]:
        """Return the point arrays of maps/NAME.vtp. They are NaN outside the modelled region."""
        summary = self.analysis.summary
        assert summary, "only a fitted scan has maps"

        def expand_region(values: np.ndarray) -> np.ndarray:
            assert self.alignment
            expanded = np.full(len(fit.vertices), np.nan, np.float32)
            expanded[self.alignment.vertex_indices] = values
            return expanded

        maps = {
            "seen": fit.observed_mask,
            "state": fit.vertex_states,
            "error_mm": summary.unit.length_mm * fit.distances,
        }
        if summary.measures:
            maps["asymmetry_mm"] = summary.measures.asymmetry_mm
        if self.deviation:
            maps["deviation_mm"] = expand_region(self.deviation.outwards_mm)
            maps["deviation_sd"] = expand_region(self.deviation.outwards_sd)
        if prediction := self.prediction:
            severity_maps_sd = prediction.severity_maps_sd
            maps |= {f"severity_{n}": expand_region(each) for n, each in severity_maps_sd.items()}
            maps["severity_sd"] = expand_region(severity_maps_sd[prediction.likeliest_deformity])
        if self.change:
            maps |= self.change.build_vertex_maps()
        return maps
