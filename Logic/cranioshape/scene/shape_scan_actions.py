"""Measures or scores a new scan, and compares it with an earlier visit."""

from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np

from cranioshape.scene import display, nodes, shape_inputs
from cranioshape.scene.browser import open_in_browser
from cranioshape.scene.hashing import clear_hash_cache, hash_node, hash_path, hash_setting
from cranioshape.scene.nodes import Node
from cranioshape.scene.shape_model_actions import ModelActions
from cranioshape.scene.shape_state import (
    MEASURE_STAGE,
    MODEL_STAGE,
    REFERENCE_STAGE,
    SCORE_INPUT_ROLES,
    to_point_lists,
)
from cranioshape.scene.shape_subject import SubjectDisplay
from cranioshape.schema import shape_requests as requests
from cranioshape.schema.errors import InputError
from cranioshape.schema.shape_requests import ACCEPTED, BARE, Review
from cranioshape.schema.shape_settings import MeasureSettings, ScoreSettings
from cranioshape.schema.trace_state import NOT_GIVEN, SCORE_STAGE

_NO_CHANGE = Review()


class ScanActions(ModelActions, SubjectDisplay):
    def find_new_scans(self, is_required: bool = True) -> dict[Path, Node | None]:
        """Return the earlier visit, if there is one, and the new scan; each with its node."""
        settings, scan_nodes = self.settings, list(map(self.get_node, SCORE_INPUT_ROLES))
        if not settings.new_scan and not scan_nodes[1]:
            if is_required:
                raise InputError("Choose the scan to measure or score.")
            return {}
        node_paths = iter(shape_inputs.assign_scan_paths(list(filter(None, scan_nodes))))
        scans: dict[Path, Node | None] = {}
        for text, node in zip((settings.earlier_scan, settings.new_scan), scan_nodes, strict=True):
            if text and node:
                raise InputError(f"Choose either the file {text} or the node {node.GetName()}.")
            if text or node:
                scans[next(node_paths) if node else Path(text)] = node
        if len(scans) > 1 and 0 <= settings.age_months < settings.earlier_age_months:
            raise InputError("The age at the earlier visit exceeds the age at the new scan.")
        return scans

    def _merge_review(self, review: Review, scan_hash: str) -> Review:
        """Return all that the reviewer has stated about the scan with `scan_hash`."""
        results = self.results
        is_same_scan = scan_hash == results.scored_scan_hash
        marks = results.score_review if is_same_scan else ()
        has_corrections = is_same_scan and not review.clears_corrections
        points = results.score_corrections if has_corrections else {}
        # An acceptance does not extend to another fit.
        is_accepted = ACCEPTED in marks and review is _NO_CHANGE
        is_bare = BARE in marks if review.is_bare is None else review.is_bare
        return Review(
            {label: np.array(point) for label, point in points.items()} | review.points_lps,
            review.vertex_points_lps,
            is_accepted=review.is_accepted or is_accepted or None,
            is_bare=is_bare or None,
        )

    def _show_new_scan(self, view: requests.ScoreView, stage: str, scan_hash: str) -> None:
        subject = view.subject
        self.results = replace(
            self.results,
            scan_stage=stage,
            score_report=str(view.report),
            scored_scan_hash=scan_hash,
            score_review=subject.review,
            score_corrections=to_point_lists(subject.corrections),
        )
        columns = {column: [cell] for column, cell in subject.row.items()}
        title = "Measures" if stage == MEASURE_STAGE else "Score"
        nodes.set_table(self.ensure_result_node("score_table", "Table", title), columns)
        self.store_text("score_page", f"{title} report", view.report_html)
        for node in filter(None, map(self.get_node, SCORE_INPUT_ROLES)):
            if not node.IsA("vtkMRMLVolumeNode"):
                display.set_visible(node, False)
        self.remove_nodes("landmarks")
        self.show_subject(subject, "")
        self.apply_texture_setting()
        if view.problems:
            raise InputError(view.problems[0])

    def _submit_new_scan(
        self, stage: str, review: Review, model_directory: Path | None = None, revision: str = ""
    ) -> None:
        """Score against the model or the export in `model_directory`; without one, only measure."""
        settings, scans = self.settings, self.find_new_scans()
        content_hashes = [hash_node(node) or hash_path(str(path)) for path, node in scans.items()]
        scan_hash, name = hash_setting(content_hashes[-1]), f"{stage}-{list(scans)[-1].stem}"
        merged_review = self._merge_review(review, scan_hash)
        ages_months = (settings.earlier_age_months, settings.age_months)[-len(scans) :]
        source = [revision or model_directory, *scans, *content_hashes, merged_review]
        job_settings = MeasureSettings(
            scans=tuple(scans),
            output_directory=shape_inputs.get_workspace_directory(name, source),
            ages_months=tuple(age if age >= 0 else None for age in ages_months),
            sex=None if settings.sex == NOT_GIVEN else settings.sex,
            side=None if settings.side == NOT_GIVEN else settings.side,
            visits=len(scans) > 1,
            align_on=settings.align_on,
            unit=settings.unit or None,
            faces=settings.faces,
            names=settings.names,
        )
        if model_directory:
            job_settings = ScoreSettings(**vars(job_settings), model_directory=model_directory)
        scene_scans = shape_inputs.read_scan_nodes({p: n for p, n in scans.items() if n})
        request = requests.ScoreScans(job_settings, revision, scene_scans, merged_review)
        self.submit_stage(stage, request, lambda view: self._show_new_scan(view, stage, scan_hash))

    def measure_scan(self, review: Review = _NO_CHANGE) -> None:
        """Measure the new scan, whatever the state of the model."""
        clear_hash_cache()
        self._submit_new_scan(MEASURE_STAGE, review)

    def score_scan(self, review: Review = _NO_CHANGE) -> None:
        """Score the new scan against the reference model, or else the updated model."""
        clear_hash_cache()
        self.find_new_scans()
        submit_score = partial(self._submit_new_scan, SCORE_STAGE, review)
        if directory_text := self.settings.reference_model:
            self._submit_new_scan(REFERENCE_STAGE, review, Path(directory_text))
        elif self.list_changed_inputs(MODEL_STAGE):
            self.rebuild_model(lambda: self.call_with_directory(submit_score))
        else:
            self.call_with_directory(submit_score)

    def review_new_scan(self, review: Review) -> None:
        if self.results.scan_stage == MEASURE_STAGE:
            self.measure_scan(review)
        else:
            self.score_scan(review)

    def open_score_report(self) -> None:
        self.require_current(self.results.scan_stage)
        path, page = Path(self.results.score_report), self.get_node("score_page")
        if page and not (path.is_file() and path.read_text("utf-8") == page.GetText()):
            path = shape_inputs.get_workspace_directory("score", page.GetText()) / "report.html"
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_text(page.GetText(), "utf-8")
        open_in_browser(path)
