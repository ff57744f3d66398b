"""The scans in a `score` directory, and how a later run adds to them."""

import logging
from collections.abc import Collection, Mapping
from dataclasses import dataclass, replace
from itertools import count

from cranioshape.covariates.schema import SubjectCovariates
from cranioshape.io.files import find_unused_name, normalize_name
from cranioshape.schema.visit_regions import UNCHANGED_REGION
from cranioshape.shape_model.records import ScanRecord

_log = logging.getLogger("cranioshape")
_SUBJECT_LABEL = "this child"


@dataclass(frozen=True)
class ScoredScan:
    record: ScanRecord
    covariates: SubjectCovariates
    """As given in the run that scored this scan, including that run's unit."""
    earlier_visits: tuple[str, ...] = ()
    """The same child's earlier scans in that run, earliest first."""
    align_on: str = UNCHANGED_REGION
    """The region on which it is aligned with the latest of those."""
    code_number: int = 0
    """Of its code in reports, which `merge_history` assigns. A printed report keeps its key."""


def select_subject_label(stored: Mapping[str, ScoredScan], scan_hashes: Collection[str]) -> str:
    """Return the `child` of a run with `visits`. Runs share one only if they share a scan."""
    labels = [
        (scan.record.scan_hash, scan.covariates.row.get("child", "")) for scan in stored.values()
    ]
    for scan_hash, label in labels:
        if scan_hash and scan_hash in scan_hashes and label.startswith(_SUBJECT_LABEL):
            return label
    used_labels = {label for _, label in labels}
    if _SUBJECT_LABEL in used_labels:
        return find_unused_name(_SUBJECT_LABEL, used_labels)
    return _SUBJECT_LABEL


def merge_history(
    stored: Mapping[str, ScoredScan], given: Mapping[str, ScoredScan]
) -> dict[str, ScoredScan]:
    """Append `given` to `stored`. A given scan always gets its own name.

    It replaces a stored scan of that name and content. One with other content is renamed.
    """
    # A visit that is absent from `given` must not resolve to a stored scan of the same name.
    given = {
        name: replace(scan, earlier_visits=tuple(n for n in scan.earlier_visits if n in given))
        for name, scan in given.items()
    }
    merged, given_names = dict(given), {normalize_name(name): name for name in given}
    new_names: dict[str, str] = {}
    for name, scan in stored.items():
        given_name = given_names.get(normalize_name(name))
        if given_name and given[given_name].record.scan_hash == scan.record.scan_hash:
            new_names[name] = given_name
        elif given_name and scan.record.fit_path:
            used_names = [*stored, *given, *new_names.values()]
            new_names[name] = find_unused_name(f"{name}_earlier", used_names)
            _log.warning("The earlier results of another '%s' are now '%s'.", name, new_names[name])
        elif not given_name and scan.record.scan_hash:
            new_names[name] = name

    retained = {}
    for name, new_name in new_names.items():
        visits = tuple(new_names[n] for n in stored[name].earlier_visits if n in new_names)
        if new_name not in given:
            retained[new_name] = replace(stored[name], earlier_visits=visits)
        elif not given[new_name].earlier_visits and not given.keys() & visits:
            # Comparing visit 3 with visit 2 must not discard visit 2's change since visit 1.
            align_on = stored[name].align_on
            merged[new_name] = replace(given[new_name], earlier_visits=visits, align_on=align_on)
    stored_numbers = {new_name: stored[name].code_number for name, new_name in new_names.items()}
    new_numbers = count(max((scan.code_number for scan in stored.values()), default=0) + 1)
    return {
        name: replace(scan, code_number=stored_numbers.get(name) or next(new_numbers))
        for name, scan in (retained | merged).items()
    }
