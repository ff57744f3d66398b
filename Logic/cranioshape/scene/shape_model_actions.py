"""Rebuilds, opens, saves and exports the TRACE module's model."""

from collections.abc import Callable, Mapping
from dataclasses import replace
from pathlib import Path

from cranioshape.scene.hashing import clear_hash_cache
from cranioshape.scene.shape_model_fitting import ModelFitting
from cranioshape.scene.shape_model_store import NO_TABLE, Callback, do_nothing, get_table_format
from cranioshape.scene.shape_state import (
    FITS_STAGE,
    INPUT_ROLES,
    MODEL_STAGE,
)
from cranioshape.schema import shape_requests as requests
from cranioshape.schema.shape_requests import ModelView, Review
from cranioshape.schema.shape_settings import (
    ExportSettings,
    RebuildSettings,
)
from cranioshape.schema.table_format import TableFormat


class ModelActions(ModelFitting):
    def submit_rebuild(
        self,
        on_done: Callback,
        reviews: Mapping[str, Review] | None = None,
        drop: tuple[str, ...] = (),
    ) -> None:
        """Analyse the stored fits again. A directory that the user opened is not changed."""

        def finish_rebuild(_: ModelView) -> None:
            self.results = replace(self.results, is_read_only=False)
            on_done()

        def submit_request(directory: Path, revision: str) -> None:
            analysis, covariates = self.get_analysis(), self.get_covariates_change()
            exclude = tuple(name for name in self.settings.exclude if name not in drop)
            job_settings = RebuildSettings(
                model_directory=directory,
                output_directory=self.get_writable_directory(),
                covariates=covariates,
                table_format=get_table_format(self.settings) if covariates else TableFormat(),
                drop=drop,
                analysis=replace(analysis, exclude=exclude),
            )
            # A report with faces shows raw scans.
            scans = self.read_subject_scans(None if analysis.faces else list(reviews or ()))
            request = requests.RebuildModel(job_settings, revision, scans, dict(reviews or {}))
            self.submit_model(request, (MODEL_STAGE,), finish_rebuild)

        self.call_with_directory(submit_request)

    def rebuild_model(self, on_done: Callback = do_nothing) -> None:
        """Apply every changed input. Scans are fitted only if they or the fitter have changed."""
        clear_hash_cache()
        if self.list_changed_inputs(FITS_STAGE):
            self.update_fits(on_done)
        else:
            self.submit_rebuild(on_done)

    def open_model(self, directory: Path) -> None:
        def finish_opening(_: ModelView) -> None:
            self.forget_subjects()
            self.results = replace(
                self.results, is_read_only=True, source_id="", has_only_selected_scans=False
            )

        # The model stores its own inputs.
        cleared = NO_TABLE | {"scans_directory": "", "weights": "", "adapt_steps": 0}
        stages = (FITS_STAGE, MODEL_STAGE)
        self.submit_model(
            requests.OpenModel(directory), stages, finish_opening, cleared, INPUT_ROLES
        )

    def save_model(self, output_directory: Path) -> None:
        def finish_saving(_: None) -> None:
            directory = str(output_directory)
            self.results = replace(self.results, model_directory=directory, is_read_only=True)

        self.require_current(MODEL_STAGE)
        self.call_with_directory(
            lambda directory, revision: self.submit(
                requests.SaveModel(directory, revision, output_directory), finish_saving
            )
        )

    def export_model(self, output_directory: Path, on_report: Callable[[Path], None]) -> None:
        """Write the model without its subjects. `on_report` receives the path of the report."""

        def submit_request(directory: Path, revision: str) -> None:
            request = requests.ExportModel(ExportSettings(directory, output_directory), revision)
            self.submit(request, on_report)

        self.require_current(MODEL_STAGE)
        self.call_with_directory(submit_request)
