"""Records the inputs of each stage of a module, and finds the results that are out of date."""

import json
from abc import abstractmethod
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import ClassVar

from cranioshape.scene.hashing import clear_hash_cache
from cranioshape.scene.state import ModuleState
from cranioshape.schema.errors import InputError
from cranioshape.schema.module_state import ModuleSettings
from cranioshape.schema.requests import Request
from cranioshape.storage.scene_parameters import INPUT_HASHES_KEY

type InputHashes = Mapping[str, str | None]
"""By each input's name, which is a stored key and is shown to the user. None is unknown."""


def format_changed_inputs(names: Sequence[str]) -> str:
    return f"Out of date. Changed: {', '.join(names)}." if names else ""


class StagedState[Settings: ModuleSettings, Results](ModuleState[Settings, Results]):
    """A module whose results know their inputs.

    A result is out of date while an input of its stage, or of a stage upstream, differs from the
    one that it was computed from. So undoing a change makes it current again.
    """

    UPSTREAM_STAGES: ClassVar[Mapping[str, str | None]]
    """Each stage's name, which is a stored key, and the stage that it is computed from."""
    WORKER_ONLY_STAGES: ClassVar[Collection[str]] = ()
    """Those whose requests read no node's voxels or mesh, so that a large CT is not rehashed."""

    @abstractmethod
    def hash_inputs(self, stage: str) -> InputHashes:
        """Hash the inputs that `stage` adds to those upstream. Invalid ones must not raise."""

    @abstractmethod
    def has_result(self, stage: str) -> bool: ...

    def infer_inputs(self, stage: str) -> InputHashes:
        """Return the hashes to record for a result without any, as in a scene of 0.4.0."""
        return self.hash_inputs(stage)

    def _read_records(self) -> dict[str, InputHashes]:
        return json.loads(self.get_parameter_node().GetParameter(INPUT_HASHES_KEY) or "{}")

    def _list_stage_chain(self, stage: str) -> list[str]:
        upstream = self.UPSTREAM_STAGES[stage]
        return [*(self._list_stage_chain(upstream) if upstream else ()), stage]

    def _ensure_record(self, stage: str) -> InputHashes:
        if stage not in self._read_records():
            self.record_inputs(stage, self.infer_inputs(stage))
        return self._read_records()[stage]

    def record_inputs(self, stage: str, hashes: InputHashes | None = None) -> None:
        """Record that the result of `stage` was computed from its upstream result and `hashes`.

        Args:
            hashes: From `hash_inputs(stage)`. By default the current ones.
        """
        upstream = self.UPSTREAM_STAGES[stage]
        record = {
            **(self._ensure_record(upstream) if upstream else {}),
            **(self.hash_inputs(stage) if hashes is None else hashes),
        }
        records = self._read_records() | {stage: record}
        self._write_parameters({INPUT_HASHES_KEY: json.dumps(records)})

    def submit_stage[Result](
        self, stage: str, request: Request[Result], on_result: Callable[[Result], None]
    ) -> None:
        """Submit `request`. If it succeeds, record the inputs as they are now."""
        if stage not in self.WORKER_ONLY_STAGES:
            clear_hash_cache()
        hashes = self.hash_inputs(stage)

        def record_and_continue(result: Result) -> None:
            self.record_inputs(stage, hashes)
            on_result(result)

        self.submit(request, record_and_continue)

    def list_changed_inputs(self, stage: str) -> list[str]:
        """Return the names of the inputs that make the result of `stage` out of date."""
        if not self.has_result(stage):
            return []
        hashes: dict[str, str | None] = {}
        changed_names = set()
        for chain_stage in self._list_stage_chain(stage):
            hashes |= self.hash_inputs(chain_stage)
            if self.has_result(chain_stage):
                record = self._ensure_record(chain_stage)
                changed_names |= {n for n in hashes if hashes[n] not in (None, record.get(n, ""))}
        return [name for name in hashes if name in changed_names]

    def require_current(self, stage: str) -> None:
        """Raise `InputError` if the result of `stage` is out of date. Call it before any export."""
        clear_hash_cache()
        if names := self.list_changed_inputs(stage):
            raise InputError(
                f"The {stage} is out of date; update it first. Changed: {', '.join(names)}."
            )
