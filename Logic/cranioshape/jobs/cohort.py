"""Merges one run's scans into a model's stored subjects. Content identifies a scan."""

import logging
from collections.abc import Callable, Hashable, Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path

from cranioshape.io.files import find_unused_name, get_stem, list_qualified_names, normalize_name
from cranioshape.schema.errors import OutputError
from cranioshape.schema.shape_settings import NO_VOLUME_OPTIONS, VolumeOptions
from cranioshape.shape_model.records import ScanRecord
from cranioshape.storage.fits import create_scan_record, is_scan_available

_log = logging.getLogger("cranioshape")
# From the most specific, so that each of several copies matches its own subject.
_MATCH_KEYS: tuple[Callable[[ScanRecord], Hashable], ...] = (
    lambda record: (record.scan_hash, record.path.resolve()),
    lambda record: (record.scan_hash, get_stem(record.path)),
    lambda record: record.scan_hash,
)


@dataclass
class Cohort:
    records: dict[str, ScanRecord] = field(default_factory=dict)
    """Stored subjects in their order, and then new ones."""
    given_names: list[str] = field(default_factory=list)
    """The subjects whose scans this run gives."""
    new_names: dict[str, str] = field(default_factory=dict)
    """The current name of each stored subject that remains, by its stored name."""
    missing_paths: list[Path] = field(default_factory=list)
    """Given paths of stored subjects that cannot be opened now."""

    @property
    def given_records(self) -> dict[str, ScanRecord]:
        return {name: self.records[name] for name in self.given_names}

    @property
    def added_names(self) -> set[str]:
        """The subjects that this run adds to stored ones. Empty in a model's first run."""
        return self.records.keys() - self.new_names.values() if self.new_names else set()


def _match_content(
    stored: Mapping[str, ScanRecord], given: Mapping[str, ScanRecord]
) -> dict[str, str]:
    """Map given names to the stored names of the same scans, one to one."""
    matches: dict[str, str] = {}
    for get_key in _MATCH_KEYS:
        matched_names = set(matches.values())
        candidates: dict[Hashable, list[str]] = {}
        for name, record in stored.items():
            if record.scan_hash and name not in matched_names:
                candidates.setdefault(get_key(record), []).append(name)
        for name, record in given.items():
            if name not in matches and (names := candidates.get(get_key(record))):
                matches[name] = names.pop(0)
    return matches


def _select_name(stored_name: str, stored: ScanRecord, given_name: str, given: ScanRecord) -> str:
    """A subject follows its file's name, unless the given file is only a copy."""
    if get_stem(stored.path) == get_stem(given.path):
        # Without the other scans of that name in the run, visit1_head is given as head.
        return given_name if len(given_name) > len(stored_name) else stored_name
    if is_scan_available(stored):
        _log.warning("%s: Is a copy of the subject '%s', so is not added.", given.path, stored_name)
        return stored_name
    return given_name


def _find_free_name(name: str, path: Path, used_names: Mapping[str, str]) -> str:
    free_names = (
        n for n in list_qualified_names(path, name) if normalize_name(n) not in used_names
    )
    return next(free_names, None) or find_unused_name(name, used_names.values())


def merge_scans(
    stored: Mapping[str, ScanRecord],
    scans: Mapping[str, Path],
    options: VolumeOptions = NO_VOLUME_OPTIONS,
) -> Cohort:
    """Return every stored record, and a record without a fit for each new scan.

    Raises:
        OutputError: A fitted scan's path now holds other content. It could be an edit of that
            scan or another person, and neither replacing nor adding is right for both.
    """
    cohort = Cohort()
    stored_options = {s.path.resolve(): s.volume_options for s in stored.values() if s.fit_path}
    given = {
        name: create_scan_record(path, options or stored_options.get(path.resolve(), options))
        for name, path in scans.items()
    }
    matches, records = _match_content(stored, given), dict(stored)
    matched_names = set(matches.values())
    names_by_path = {s.path.resolve(): n for n, s in stored.items() if n not in matched_names}
    for name, scan in list(given.items()):
        if name in matches or (stored_name := names_by_path.get(scan.path.resolve())) is None:
            continue
        if not stored[stored_name].fit_path and not stored[stored_name].is_constrained:
            matches[name], records[stored_name] = stored_name, scan
        elif not scan.scan_hash:
            cohort.missing_paths.append(given.pop(name).path)
        else:
            raise OutputError(
                f"{scan.path}: has changed since it was fitted as the subject '{stored_name}'. "
                "To add it as another subject, rename the file. To replace that subject, "
                f'add --drop "{stored_name}"'
            )

    # A path that never led to a file is no subject.
    matched_names = set(matches.values())
    cohort.new_names = {
        name: name
        for name, record in records.items()
        if record.scan_hash or record.fit_path or name in matched_names
    }
    selected_names = {
        stored_name: _select_name(stored_name, records[stored_name], name, given[name])
        for name, stored_name in matches.items()
    }
    # Renamed subjects release their names first, as files may have swapped theirs.
    used_names = {normalize_name(n): n for n in cohort.new_names if selected_names.get(n, n) == n}
    for name, stored_name in matches.items():
        record, scan, new_name = records[stored_name], given[name], selected_names[stored_name]
        if new_name != stored_name:
            new_name = cohort.new_names[stored_name] = _find_free_name(name, scan.path, used_names)
            used_names[normalize_name(new_name)] = new_name
            _log.warning("%s: The subject '%s' is now '%s'.", scan.path, stored_name, new_name)
        if new_name != stored_name or get_stem(scan.path) == get_stem(record.path):
            records[stored_name] = replace(record, path=scan.path)

    cohort.records = {new: records[old] for old, new in cohort.new_names.items()}
    # As in a single run, visit3/head.ply is visit3_head beside visit1_head and visit2_head.
    names_by_stem = {normalize_name(get_stem(s.path)): name for name, s in cohort.records.items()}
    used_names = names_by_stem | used_names
    for name, scan in given.items():
        if name in matches:
            cohort.given_names.append(cohort.new_names[matches[name]])
            continue
        new_name = _find_free_name(name, scan.path, used_names)
        if new_name != name:
            other = used_names[normalize_name(name)]
            _log.warning(
                "%s: Is added as '%s', as '%s' has the same name.", scan.path, new_name, other
            )
        used_names[normalize_name(new_name)] = new_name
        cohort.records[new_name] = scan
        cohort.given_names.append(new_name)
    return cohort
