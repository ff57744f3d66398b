"""The alignment of visits and the separation of growth, on fits with a known change."""

from pathlib import Path

import numpy as np
import pytest
from scipy.spatial.transform import Rotation
from scipy.special import expit

from benchmarks.visits import OPERATIONS
from cranioshape import Analysis, InputError
from cranioshape.covariates.schema import SubjectCovariates, parse_covariates
from cranioshape.geometry.closest_points import SurfaceLocator
from cranioshape.geometry.transforms import build_affine, transform_points
from cranioshape.reports.visits import build_visit_cells
from cranioshape.schema.visit_regions import describe_visit_change
from cranioshape.shape_model.child_history import (
    compute_outlines,
    group_visits,
    select_measured_scan,
)
from cranioshape.shape_model.records import ScanRecord
from cranioshape.shape_model.scan_analysis import analyze_scan
from cranioshape.shape_model.scan_result import ScanResult
from cranioshape.shape_model.score_history import ScoredScan, merge_history
from cranioshape.shape_model.study import Study
from cranioshape.shape_model.visits import compare_visits, find_earlier_visits
from cranioshape.trace.fit import Fit
from cranioshape.trace.head_template import load_head_template
from cranioshape.trace.vertex_states import VertexState

TEMPLATE = load_head_template()
HEAD_MM, STUDY = TEMPLATE.mesh_mm, Study(TEMPLATE, "pointnet", Analysis())
VERTICES_MM, SURFACE = HEAD_MM.vertices, SurfaceLocator(HEAD_MM)
IS_OCCIPUT = (VERTICES_MM[:, 1] > 60) & (VERTICES_MM[:, 2] > 0)
# The later scan is in another pose, and in centimetres.
LATER_POSE = build_affine(0.1 * Rotation.random(None, 1).as_matrix(), (30, -4, 12))
# The WHO median grows by 3.0% between these.
AGES_DAYS = (365, 548)


def compare(later_mm, ages_days=(np.nan, np.nan), is_missing=False, region_name="unchanged"):
    """Return both visits' results and their fits. Each fit has smooth errors of 0.1 mm."""
    fits, scans = {}, []
    for seed, (name, vertices_mm, pose) in enumerate(
        [("earlier", VERTICES_MM, np.eye(4)), ("later", later_mm, LATER_POSE)]
    ):
        waves = np.sin(VERTICES_MM @ np.random.default_rng(seed).normal(0, 0.05, (3, 8)))
        vertices_mm = vertices_mm + 0.05 * waves.sum(1, keepdims=True) * HEAD_MM.vertex_normals
        states = np.zeros(len(vertices_mm), np.uint8)
        states[is_missing] = VertexState.MISSING
        fits[name] = Fit(
            transform_points(pose, vertices_mm),
            np.linalg.inv(pose),
            np.zeros(len(states), np.float32),
            None,
            states,
            np.empty((0, 0, 3)),
        )
        covariates = SubjectCovariates("child", ages_days[seed], "female")
        analysis = analyze_scan(name, ScanRecord(Path(name), name), fits[name], covariates, STUDY)
        scans.append(select_measured_scan(analysis))
    return scans[0], compare_visits(*scans, fits, STUDY, region_name), fits


def assert_change(change_mm, operated_mm, scale=1.0):
    expected_mm = -scale * SURFACE.compute_signed_distances(operated_mm)
    is_peak, is_unchanged = expected_mm > 0.9 * expected_mm.max(), np.abs(expected_mm) < 0.05
    assert change_mm[is_peak].mean() == pytest.approx(expected_mm[is_peak].mean(), abs=0.3)
    assert np.quantile(np.abs(change_mm[is_unchanged]), 0.99) < 0.5
    return is_peak, is_unchanged


@pytest.mark.parametrize("name", OPERATIONS)
def test_operation_is_measured_from_the_region_that_it_left_unchanged(name):
    operated_mm = VERTICES_MM + OPERATIONS[name](VERTICES_MM)
    change = compare(operated_mm)[1].change
    is_peak, is_unchanged = assert_change(change.outwards_mm, operated_mm)
    assert not change.region_mask[is_peak].any()
    assert change.region_mask[is_unchanged].mean() > 0.7
    assert (change.growth, change.is_approximate) == (None, False)


def test_remodelled_vault_is_measured_from_the_face_although_the_jaw_moved():
    _, y, z = VERTICES_MM.T[..., None]
    operated_mm = VERTICES_MM * (1 + expit((z - 10 + 0.3 * y) / 4) * (0.1, -0.06, 0.04))
    change = compare(operated_mm + expit((-z - 55) / 4) * (0, 3, -6))[1].change
    is_vault = TEMPLATE.vault_weights > 0.9
    expected_mm = -SURFACE.compute_signed_distances(operated_mm[is_vault])
    np.testing.assert_allclose(change.outwards_mm[is_vault], expected_mm, atol=0.8)

    with pytest.raises(InputError, match=r"no region is unchanged .* --align-on"):
        compare(operated_mm + 3 * np.sin(VERTICES_MM / 12), is_missing=z[:, 0] < 5)


def test_growth_is_separated_from_the_operation_if_both_ages_are_known():
    operated_mm = VERTICES_MM + OPERATIONS["forehead"](VERTICES_MM)
    earlier, later, fits = compare(1.04 * operated_mm, AGES_DAYS)
    maps, cells = later.change.build_vertex_maps(), build_visit_cells(later.change)
    assert_change(maps["change_beyond_growth_mm"], operated_mm, 1.04)
    assert 2.5 < np.median(maps["growth_mm"][IS_OCCIPUT]) < 4
    np.testing.assert_allclose(
        maps["growth_mm"] + maps["change_beyond_growth_mm"], maps["change_mm"], atol=1e-5
    )
    assert cells["growth_percent"] == pytest.approx(4, abs=0.15)
    assert cells["expected_growth_percent"] == pytest.approx(3.0, abs=0.05)
    assert "(WHO median: 3.0%). Beyond that" in describe_visit_change(cells)

    # The outlines are aligned as the map is, so their gap is the change.
    outlines = compute_outlines([earlier, later], fits)
    gaps_mm = outlines["later"].points_mm[180, 1] - outlines["earlier"].points_mm[180, 1]
    assert gaps_mm == pytest.approx(maps["change_mm"][VERTICES_MM[:, 1].argmax()], abs=0.7)


@pytest.mark.parametrize(("scale", "growth_percent"), [(1.12, 6.1), (0.97, 0)])
def test_change_of_size_that_the_ages_do_not_explain_is_no_growth(scale, growth_percent):
    growth = compare(scale * VERTICES_MM, AGES_DAYS)[1].change.growth
    assert 100 * (growth.size_ratio - 1) == pytest.approx(growth_percent, abs=0.05)
    remainder_mm = np.median(growth.remainder_mm[IS_OCCIPUT])
    assert remainder_mm == pytest.approx(80 * (scale - growth.size_ratio), rel=0.2)


def test_named_region_is_obeyed_although_it_moved():
    operated_mm = VERTICES_MM + OPERATIONS["posterior"](VERTICES_MM)
    on_face, on_whole = (compare(operated_mm, region_name=n)[1].change for n in ("face", "whole"))
    assert_change(on_face.outwards_mm, operated_mm)
    assert (on_face.region_mask == TEMPLATE.regions["face"]).all()
    assert on_whole.region_mask.all()
    assert np.median(on_whole.outwards_mm[TEMPLATE.regions["face"]]) > 2


def test_named_region_that_the_scans_lack_is_refused():
    with pytest.raises(InputError, match=r"both visits show only \d+% of the face"):
        compare(VERTICES_MM, is_missing=VERTICES_MM[:, 2] < 15, region_name="face")


@pytest.mark.parametrize(
    ("column", "cells", "is_chronological", "expected"),
    [
        ("age_months", ("12", "6", ""), True, "bac"),
        ("age_months", ("12", "12", "6"), True, "cab"),
        ("age_months", ("12", "12", "6"), False, None),
        ("age_months", ("12", "6", ""), False, None),
        ("scan date", ("25/03/2024", "01/12/2023", "02/01/2024"), False, "bca"),
        ("scan date", ("2024-03-25", "2023-12-01", "2024-01-02"), True, "bca"),
    ],
)
def test_visits_follow_ages_then_dates_then_a_stated_order(
    column, cells, is_chronological, expected
):
    table = {name: {"child": "1", column: cell} for name, cell in zip("abc", cells, strict=True)}
    covariates = parse_covariates("abc", table)
    if expected is None:
        with pytest.raises(InputError, match="came first"):
            find_earlier_visits(covariates, is_chronological)
    else:
        assert find_earlier_visits(covariates, is_chronological)[expected[2]] == tuple(expected[:2])


def test_only_scans_that_runs_link_as_visits_share_a_sheet():
    links = {"third": ("second",), "other": (), "second": ("first",), "first": ()}
    scans = [
        ScanResult(
            analyze_scan(name, ScanRecord(Path(name), name), None, SubjectCovariates("1"), STUDY),
            earlier_visits=earlier_visits,
        )
        for name, earlier_visits in links.items()
    ]
    assert [[scan.name for scan in visits] for visits in group_visits(scans)] == [
        ["first", "second", "third"],
        ["other"],
    ]


def test_scan_keeps_its_code_when_it_is_given_again_or_renamed():
    def create_scans(**hashes):
        return {
            name: ScoredScan(
                ScanRecord(Path(name), each, fit_path=Path(name)), SubjectCovariates("")
            )
            for name, each in hashes.items()
        }

    stored = merge_history({}, create_scans(a="1", b="2", c="3"))
    history = merge_history(stored, create_scans(a="1", b="4"))
    numbers = {name: scan.code_number for name, scan in history.items()}
    assert numbers == {"a": 1, "b_earlier_1": 2, "c": 3, "b": 4}
