"""The ImplantCompletion module's cutting guides and resected pieces, without its widgets."""

from dataclasses import replace

from cranioshape.geometry.mesh import concatenate_meshes
from cranioshape.reports.colours import GUIDE_RGB, RESECTED_RGB
from cranioshape.scene import implant_views as views
from cranioshape.scene.implant_inputs import collect_guide_keywords
from cranioshape.scene.implant_samples import SamplesLogic
from cranioshape.scene.implant_summaries import describe_failed_checks, summarize_guides
from cranioshape.schema import implant_requests as requests
from cranioshape.schema.guide_settings import GuideSettings
from cranioshape.schema.implant_state import GUIDES_STAGE, PartStatus


class GuidesLogic(SamplesLogic):
    def _show_guides(self, result: requests.GuidesResult) -> None:
        for role, name, meshes, rgb in (
            ("guides", "Cutting guide", result.guides, GUIDE_RGB),
            ("resected", "Resected piece", result.resected_pieces, RESECTED_RGB),
        ):
            views.set_solid_model(self, role, name, concatenate_meshes(meshes), {}, rgb)
        centre_mm = result.guides[0].vertices.mean(0)
        line = [centre_mm.tolist(), list(result.summary.guides[0].lift_axis_lps)]
        status = PartStatus(
            summarize_guides(result), line, describe_failed_checks(result.check_results)
        )
        self.results = replace(self.results, guides=status)
        views.update_display(self)

    def build_guides(self) -> None:
        """Build the guides with the current settings, none of which changes the part."""

        def submit_settings() -> None:
            self.mark_requested(GUIDES_STAGE)
            request = requests.BuildGuides(GuideSettings(**collect_guide_keywords(self)))
            self.submit_stage(GUIDES_STAGE, request, self._show_guides)

        self.mark_requested(GUIDES_STAGE)
        self._ensure_estimate(submit_settings)

    def update_guides(self) -> None:
        if self.settings.guide and not self.is_current(GUIDES_STAGE):
            self.build_guides()
