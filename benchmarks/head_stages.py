"""What each stage of the head fitter contributes, on scans with a ground-truth head."""

import argparse

from benchmarks.heads import print_scores, read_cohort_mm
from cranioshape import Analysis
from cranioshape.jobs.fitting import load_fitter
from cranioshape.runtime.device import select_device
from cranioshape.schema.settings import DEFAULT_BACKBONE
from cranioshape.shape_model.study import Study
from cranioshape.trace.fit import HeadFitter
from cranioshape.trace.head_template import load_head_template
from training.data_files import get_data_directory
from training.ground_truth import score_fits


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", choices=["cohort", "syndromic"], default="cohort")
    directory = get_data_directory() / "heads" / parser.parse_args().data
    scans_mm, truths_mm = read_cohort_mm(directory)
    template, device = load_head_template(), select_device()
    with_network = load_fitter(Study(template, DEFAULT_BACKBONE, Analysis()), device)
    without_network = HeadFitter(None, device)
    for label, fitter, is_bare, refine in (
        ("locator", without_network, False, False),
        ("locator and TRACE", with_network, False, False),
        ("locator and refinement", without_network, False, True),
        ("all but the search for covers", with_network, True, True),
        ("all", with_network, False, True),
    ):
        fits = (fitter.fit_scan(scan, None, is_bare, refine) for scan in scans_mm)
        scores = score_fits((fit.to_mesh(template) for fit in fits), truths_mm)
        print_scores(label, {name: float(values.mean()) for name, values in scores.items()})


if __name__ == "__main__":
    main()
