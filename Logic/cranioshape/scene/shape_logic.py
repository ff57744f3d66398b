"""The actions of the TRACE module, without its widgets."""

from dataclasses import replace
from pathlib import Path

import slicer

from cranioshape.scene import shape_inputs
from cranioshape.scene.browser import open_in_browser
from cranioshape.scene.placement import stop_placing
from cranioshape.scene.shape_gallery import GalleryDisplay
from cranioshape.scene.shape_model_store import get_table_format
from cranioshape.scene.shape_scan_actions import ScanActions
from cranioshape.scene.shape_state import (
    MODEL_STAGE,
    SUBJECT_ROLES,
)
from cranioshape.schema import shape_requests as requests
from cranioshape.schema.requests import WriteDemoScans
from cranioshape.schema.shape_requests import Review
from cranioshape.schema.table_format import TableFormat
from cranioshape.schema.trace_state import SCORE_STAGE
from cranioshape.storage.model_revision import has_revision


class ShapeLogic(ScanActions, GalleryDisplay):
    """Each action returns at once, and finishes when the worker is polled."""

    def load_demo(self) -> None:
        def on_result(directory: Path) -> None:
            self.settings = replace(self.settings, scans_directory=str(directory), covariates="")

        self.submit(WriteDemoScans(Path(slicer.app.temporaryPath)), on_result)

    def clear_table_format(self) -> None:
        self.settings = replace(self.settings, encoding="", column_roles=())

    def set_column_role(self, header: str, role: str) -> None:
        stated = TableFormat(((header, role),)).apply_to(TableFormat(self.settings.column_roles))
        self.settings = replace(self.settings, column_roles=stated.column_roles)

    def create_table_request(self) -> requests.SummarizeTable | None:
        """Return None unless the table of covariates exists, and there are scans to match."""
        settings, results = self.settings, self.results
        directory = Path(settings.scans_directory)
        scans = (directory,) if settings.scans_directory and directory.is_dir() else ()
        paths = shape_inputs.assign_scan_paths(self.get_nodes("scan_models"))
        names = (*(path.stem for path in paths), *(subject.name for subject in results.subjects))
        if not Path(settings.covariates).is_file() or not (scans or names):
            return None
        model_directory = Path(results.model_directory)
        return requests.SummarizeTable(
            Path(settings.covariates),
            scans,
            tuple(sorted(set(names))),
            get_table_format(settings),
            model_directory if has_revision(model_directory, results.revision) else None,
        )

    def update_results(self) -> None:
        """Update the model, and then the score if there is one."""
        is_scored = self.has_result(SCORE_STAGE) and not self.settings.reference_model
        if is_scored and self.find_new_scans(False):
            self.score_scan()
        else:
            self.rebuild_model()

    def open_report(self) -> None:
        self.require_current(MODEL_STAGE)
        self.call_with_directory(lambda directory, _: open_in_browser(directory / "report.html"))

    def show_gallery(self) -> None:
        def on_result(gallery: requests.GalleryView) -> None:
            self.store_gallery(gallery)
            self.arrange_gallery()

        if self.get_node("gallery"):
            self.arrange_gallery()
        else:
            self.call_with_directory(
                lambda *model: self.submit(requests.LoadGallery(*model), on_result)
            )

    def apply_view_direction(self) -> None:
        if self.is_visible("gallery"):
            self.arrange_gallery()
        elif self.is_visible("mode_row"):
            self.show_shape()

    def select_subject(self, name: str) -> None:
        def on_result(subject: requests.SubjectView) -> None:
            self.show_subject(subject, name)
            self.apply_texture_setting()

        stop_placing()
        self.call_with_directory(
            lambda directory, revision: self.submit(
                requests.LoadSubject(directory, revision, name, self.read_subject_scans([name])),
                on_result,
            )
        )

    def review_fit(self, review: Review) -> None:
        """Apply `review` to the selected subject, or else to the new scan."""
        stop_placing()
        if not (name := self.results.selected_subject):
            self.review_new_scan(review)
            return

        def show_reviewed_subject() -> None:
            self.remove_nodes("landmarks")
            self.select_subject(name)

        self.submit_rebuild(show_reviewed_subject, {name: review})

    def refit_subject(self) -> None:
        """Fit again, constrained by the earlier corrections and by the points that were moved."""
        review, name = self.collect_correction(), self.results.selected_subject
        exclude = tuple(excluded for excluded in self.settings.exclude if excluded != name)
        self.settings = replace(self.settings, exclude=exclude)
        self.review_fit(review)

    def drop_subject(self) -> None:
        """Delete the selected subject from the model, with its fit."""
        name = self.results.selected_subject
        self.submit_rebuild(lambda: self.remove_nodes(*SUBJECT_ROLES), drop=(name,))
