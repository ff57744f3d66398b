"""The page that goes with an exported model: what it holds, and what it still reveals."""

from dataclasses import replace

from cranioshape.reports.findings import summarize_classifier
from cranioshape.reports.page import encode_images, render_page
from cranioshape.reports.render import FRONT, LEFT, TOP
from cranioshape.reports.shape_renderer import ShapeRenderer
from cranioshape.schema.settings import DAYS_PER_UNIT
from cranioshape.shape_model.deidentification import ExportedModel
from cranioshape.shape_model.norms import ScanKind
from cranioshape.shape_model.study import Study


def render_export_report(study: Study, exported: ExportedModel, omits_weights: bool) -> str:
    renderer = ShapeRenderer(replace(study, analysis=replace(study.analysis, faces=False)))
    views = renderer.render_views(exported.model.mean_shape_mm, renderer.rgb, (FRONT, LEFT, TOP))
    kind = ScanKind(has_age=True, has_sex=True)
    norm, classifier = exported.get_norm(kind), exported.get_classifier(kind)
    return render_page(
        "exported_model.html",
        mean=encode_images(*views),
        region=study.analysis.region,
        keep_size=study.analysis.keep_size,
        is_custom=study.template.is_custom,
        omits_weights=omits_weights,
        subject_count=exported.get_norm(ScanKind(has_age=False, has_sex=False)).subject_count,
        mode_count=len(exported.model.std_mm),
        by_age=norm.by_age,
        by_sex=norm.by_sex,
        age_range_months=[max(0, days / DAYS_PER_UNIT["months"]) for days in norm.age_range_days],
        classifier=summarize_classifier(classifier) if classifier else None,
    )
