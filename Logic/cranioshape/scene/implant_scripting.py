"""The ImplantCompletion module for scripts: blocking methods that take and return nodes."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, fields, replace
from pathlib import Path
from typing import Any

from cranioshape.io.files import AnyPath
from cranioshape.scene import nodes
from cranioshape.scene.implant_inputs import INPUT_ROLES, SEGMENT_SETTINGS, get_segment_names
from cranioshape.scene.implant_logic import ImplantLogic
from cranioshape.scene.implant_surfaces import read_surfaces
from cranioshape.scene.nodes import Node
from cranioshape.schema.errors import InputError
from cranioshape.schema.guide_settings import GUIDE_OPTION_FIELDS
from cranioshape.schema.implant_state import (
    ESTIMATE_STAGE,
    PART_STAGE,
    SAMPLES_STAGE,
    ImplantModuleSettings,
)


@dataclass(frozen=True)
class ImplantNodes:
    implant: Node
    """The part's model, with the point arrays `thickness_mm`, `gap_mm` and so on."""
    variance: Node
    """The estimate's model, with the point array `std_mm`."""
    segments: Node
    """The segmentation of the missing bone."""
    failed_checks: Sequence[str]
    """Of the estimate, the part and the guides."""
    guides: Node | None = None
    """One model of all cutting guides, if they were requested."""
    resected: Node | None = None


class ImplantScripting(ImplantLogic):
    """A keyword is an input's role, which takes a node or None, or a setting's name."""

    def _apply_keywords(self, keywords: Mapping[str, Any], settings: ImplantModuleSettings) -> None:
        changes = {name: value for name, value in keywords.items() if name not in INPUT_ROLES}
        if unknown_names := changes.keys() - {field.name for field in fields(settings)}:
            raise TypeError(f"Unknown keywords: {', '.join(sorted(unknown_names))}.")
        guide_names = [name for name in GUIDE_OPTION_FIELDS if keywords.get(name) is not None]
        if guide_names and not changes.get("guide", settings.guide):
            raise InputError(f"{guide_names[0]} needs guide=True.")
        for role in keywords.keys() - changes.keys():
            self.set_nodes(role, [keywords[role]])
        for role, setting in SEGMENT_SETTINGS.items():
            if segment := changes.get(setting):
                changes[setting] = self._find_segment_id(role, segment)
        self.settings = replace(settings, **changes)

    def _find_segment_id(self, role: str, id_or_name: str) -> str:
        names = get_segment_names(self, role)
        matches = [key for key, name in names.items() if id_or_name in (key, name)]
        if len(matches) != 1:
            raise InputError(f"The node for '{role}' has {len(matches)} segments '{id_or_name}'.")
        return matches[0]

    def _wait_for_nodes(self) -> ImplantNodes:
        self.worker.wait()
        if not self.has_result(ESTIMATE_STAGE):
            raise InputError(self.results.summary)
        self.require_current(PART_STAGE)
        results = self.results
        return ImplantNodes(
            implant=self.get_node("implant"),
            variance=self.get_variance_node(),
            segments=self.get_node("segments"),
            failed_checks=results.failed_checks
            + results.part.failed_checks
            + results.guides.failed_checks,
            guides=self.get_node("guides"),
            resected=self.get_node("resected"),
        )

    def create_implant(self, bone: Node, **keywords: Any) -> ImplantNodes:
        """Make an implant for `bone`. Whatever `keywords` omits has its default.

        Raises:
            InputError: An input is invalid, or the bone has no defect.
            WorkerError: The job failed.
        """
        inputs = dict.fromkeys(INPUT_ROLES) | keywords | {"bone": bone}
        self._apply_keywords(inputs, ImplantModuleSettings())
        self.set_nodes("generated_from", [bone])  # the points in `keywords` are for this bone
        self.results = replace(self.results, bone_choice=self.bone_choice)
        self.generate_implant()
        return self._wait_for_nodes()

    def create_segments(self, ct: Node, **keywords: Any) -> Node:
        """Return a segmentation of the skull, the mandible, metal and the skin of `ct`."""
        self._apply_keywords(keywords | {"bone": ct}, self.settings)
        self.segment_ct()
        self.worker.wait()
        return self.get_node("corrected")

    def save_models(self, output_directory: AnyPath) -> Sequence[str]:
        """Write what `cranioshape segment` would, and return the failed checks."""
        failed_checks: list[str] = []
        self.export_models(Path(output_directory), failed_checks.extend)
        self.worker.wait()
        return failed_checks

    def open_implant(self, directory: AnyPath) -> ImplantNodes:
        """Continue from one bone's output directory."""
        self.open_result(Path(directory))
        return self._wait_for_nodes()

    def update_implant(self, **keywords: Any) -> ImplantNodes:
        """Apply `keywords`, and compute whatever is then out of date."""
        self._apply_keywords(keywords, self.settings)
        self.update_results()
        return self._wait_for_nodes()

    def _require_sample(self, number: int) -> None:
        self.require_current(SAMPLES_STAGE)
        if not 1 <= number <= self.sample_count:
            raise InputError(f"number must be from 1 to {self.sample_count}, not {number}")

    def create_sample_model(self, number: int) -> Node:
        """Return a new model of the sample with `number`, counted from 1."""
        self._require_sample(number)
        variance = self.get_variance_node()
        surfaces, model = (
            read_surfaces(variance),
            self.add_node("Model", f"Sample {number}", variance),
        )
        nodes.set_mesh(model, surfaces.displace_centre(surfaces.displacements_mm[number - 1]), {})
        return model

    def use_sample(self, number: int) -> ImplantNodes:
        """Make the part from the sample with `number`, counted from 1."""
        self._require_sample(number)
        self.show_sample(number)
        self.keep_displayed_surface()
        return self._wait_for_nodes()

    def create_restored_mandible(self) -> Node:
        """Return the model of the remaining and the missing bone, as one solid."""
        self.restore_mandible()
        self.worker.wait()
        return self.get_node("restored")

    def save_implant(self, path: AnyPath) -> None:
        """Write the part as STL or 3MF."""
        self.export_parts(Path(path))
        self.worker.wait()

    def save_results(self, output_directory: AnyPath) -> None:
        """Write what the command would."""
        self.export_results(Path(output_directory), lambda _: None)
        self.worker.wait()
