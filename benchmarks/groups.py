"""False-positive rate and power of the tests of groups and of slopes, on simulated heads."""

import argparse

import numpy as np
import torch

from cranioshape.covariates.schema import SubjectCovariates
from cranioshape.shape_model import sign_flip
from cranioshape.shape_model.contrasts import (
    Adjustments,
    Contrast,
    build_group_contrast,
    build_slope_contrast,
)
from cranioshape.shape_model.outcome_tests import SIGNIFICANCE_LEVEL, run_measure_tests
from cranioshape.shape_model.sign_flip import run_global_test, run_vertex_tests
from cranioshape.trace.head_shapes import sample_controls_mm
from cranioshape.trace.head_template import load_head_template

DESIGNS = (
    "plain",
    "groups differ in age and sex",
    "repeated visits",
    "patients vary more",
    "few patients who vary much more",
    "paired",
)
SLOPE_DESIGNS = (
    "a person's value, with repeated visits",
    "a skewed value, with which the variance grows",
    "a value that changes between visits",
)


def sample_head_offsets_mm(head_count: int, vertex_count: int) -> np.ndarray:
    """Return (heads, vertices) distances of random heads from their mean, along the normals."""
    template = load_head_template()
    controls_mm, mean_mm, modes_mm = (
        torch.tensor(array).float()
        for array in (template.controls_mm, template.mean_mm, template.modes_mm)
    )
    with torch.random.fork_rng([]):
        torch.manual_seed(0)
        heads_mm = sample_controls_mm(head_count, controls_mm, mean_mm, modes_mm).numpy()
    normal_offsets_mm = (heads_mm * template.mesh_mm.vertex_normals[template.control_indices]).sum(
        2
    )
    return (normal_offsets_mm - normal_offsets_mm.mean(0))[:, :vertex_count]


def simulate_groups(
    design: str, pool_mm: np.ndarray, rng: np.random.Generator, effect_mm: float = 0
) -> tuple[np.ndarray, Contrast]:
    """Return the (S, V) offsets of 30 people in two groups, whose size follows age and sex."""
    patient_count = 5 if design == "few patients who vary much more" else 10
    patient_std_ratio = {"patients vary more": 2, "few patients who vary much more": 3}.get(
        design, 1
    )
    rows_mm, covariates, labels = [], [], []
    for subject_index, subject_offsets_mm in enumerate(rng.choice(pool_mm, 30, replace=False)):
        is_patient = subject_index < patient_count
        is_confounded = design == "groups differ in age and sex" and is_patient
        age_days = rng.uniform(60, 400) + 200 * is_confounded
        is_male = rng.random() < 0.5 + 0.3 * is_confounded
        subject_offsets_mm = subject_offsets_mm * (patient_std_ratio if is_patient else 1)
        visit_count = 2 if design == "paired" else 1
        if design == "repeated visits":
            visit_count = int(rng.integers(1, 3 + 2 * is_patient))
        for visit in range(visit_count):
            is_affected = visit == 1 if design == "paired" else is_patient
            growth_mm = 9 * np.log(age_days + 60) + 1.5 * is_male
            rows_mm.append(
                subject_offsets_mm + 0.3 * rng.choice(pool_mm) + growth_mm + effect_mm * is_affected
            )
            covariates.append(
                SubjectCovariates(str(subject_index), age_days, "male" if is_male else "female")
            )
            labels.append(is_affected)
            age_days += rng.uniform(20, 400)
    is_group = np.array(labels)
    return np.array(rows_mm), build_group_contrast(Adjustments(covariates), is_group, ~is_group)


def simulate_slope(
    design: str, pool_mm: np.ndarray, rng: np.random.Generator, effect_mm: float = 0
) -> tuple[np.ndarray, Contrast]:
    """Return the (S, V) offsets of 20 people, which grow by `effect_mm` per unit of a predictor."""
    is_skewed, is_changing = design == SLOPE_DESIGNS[1], design == SLOPE_DESIGNS[2]
    subject_indices = np.repeat(np.arange(20), rng.integers(1, 2 if is_skewed else 5, 20))
    values = -np.log((np.arange(20) + 0.5) / 20) if is_skewed else rng.normal(size=20)
    values = values[subject_indices]
    offsets_mm = rng.choice(pool_mm, 20, replace=False)[subject_indices]
    offsets_mm = offsets_mm + 0.3 * rng.choice(pool_mm, len(values))
    if is_skewed:
        offsets_mm *= np.sqrt(0.5 + values / 2)[:, None]
    if is_changing:
        values = 0.2 * values + rng.normal(size=len(values)) * 1.5
    adjustments = Adjustments([SubjectCovariates(str(index)) for index in subject_indices])
    return offsets_mm + effect_mm * values[:, None], build_slope_contrast(adjustments, values)


def run_shape_tests(offsets_mm: np.ndarray, contrast: Contrast) -> tuple[bool, bool]:
    """Return whether any vertex is significant, and whether the whole shape is."""
    values_mm = contrast.rows @ offsets_mm
    return (
        bool(run_vertex_tests(values_mm, contrast).min() <= SIGNIFICANCE_LEVEL),
        run_global_test(values_mm, contrast) <= SIGNIFICANCE_LEVEL,
    )


def run_all_tests(offsets_mm: np.ndarray, contrast: Contrast) -> tuple[bool, bool, bool]:
    """Return `run_shape_tests`, and whether the mean offset is significant as a measure."""
    (test,) = run_measure_tests({"mean": offsets_mm.mean(1)}, lambda _: contrast, 1)
    return *run_shape_tests(offsets_mm, contrast), test.p <= SIGNIFICANCE_LEVEL


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--cohorts", type=int, default=1000)
    parser.add_argument("--vertices", type=int, default=256)
    parser.add_argument("--draws", type=int, default=sign_flip.DRAW_COUNT, help="of each test")
    options = parser.parse_args()
    sign_flip.DRAW_COUNT = options.draws
    pool_mm, rng = sample_head_offsets_mm(1000, options.vertices), np.random.default_rng(0)
    print("Significant at a vertex, in the whole shape and in a measure")
    for design in (*DESIGNS, *SLOPE_DESIGNS):
        simulate, texts = simulate_groups if design in DESIGNS else simulate_slope, []
        for effect_mm, count in ((0, options.cohorts), (3, options.cohorts // 10)):
            cohorts = (simulate(design, pool_mm, rng, effect_mm) for _ in range(count))
            rates = np.mean([run_all_tests(*cohort) for cohort in cohorts], 0)
            texts.append(f"{', '.join(f'{rate:.1%}' for rate in rates)} with {effect_mm} mm")
        print(f"{design}: {'; '.join(texts)}", flush=True)


if __name__ == "__main__":
    main()
