"""A module's state, kept in its parameter node so that the scene saves it."""

from collections.abc import Callable, Iterable, Mapping

import slicer
from slicer.ScriptedLoadableModule import ScriptedLoadableModuleLogic

from cranioshape.scene.client import get_worker_client
from cranioshape.scene.nodes import Node
from cranioshape.schema.module_state import CPU_DEVICE, ModuleSettings
from cranioshape.schema.requests import Request
from cranioshape.storage.scene_parameters import (
    VERSION_KEY,
    ParameterSerializer,
    require_supported_version,
)


class ModuleState[Settings: ModuleSettings, Results]:
    """Base class of a module's logic.

    `settings` holds what the user chose, and `results` what the worker returned. Both are frozen
    dataclasses, so change one by assignment: `logic.settings = replace(logic.settings, seed=1)`.
    Nodes are referenced by role, which is a stored key. Whatever is valid only for the current
    worker process belongs in `worker.get_cache`, and is not saved.
    """

    def __init__(
        self,
        module_name: str,
        settings_serializer: ParameterSerializer[Settings],
        results_serializer: ParameterSerializer[Results],
    ) -> None:
        self.worker, self._slicer_logic = get_worker_client(), ScriptedLoadableModuleLogic()
        self._slicer_logic.moduleName = module_name
        self._settings_serializer = settings_serializer
        self._results_serializer = results_serializer

    def get_parameter_node(self) -> Node:
        return self._slicer_logic.getParameterNode()

    @property
    def settings(self) -> Settings:
        return self._settings_serializer.deserialize(self.get_parameter_node().GetParameter)

    @settings.setter
    def settings(self, settings: Settings) -> None:
        self._write_parameters(self._settings_serializer.serialize(settings))

    @property
    def results(self) -> Results:
        return self._results_serializer.deserialize(self.get_parameter_node().GetParameter)

    @results.setter
    def results(self, results: Results) -> None:
        self._write_parameters(self._results_serializer.serialize(results))

    @property
    def is_cpu_only(self) -> bool:
        return self.settings.device == CPU_DEVICE

    def _write_parameters(self, parameters: Mapping[str, str]) -> None:
        node = self.get_parameter_node()
        require_supported_version(node.GetParameter(VERSION_KEY))
        with slicer.util.NodeModify(node):
            for key, text in parameters.items():
                node.SetParameter(key, text)

    def submit[Result](self, request: Request[Result], on_result: Callable[[Result], None]) -> None:
        """Send `request` to the worker, and return at once."""
        require_supported_version(self.get_parameter_node().GetParameter(VERSION_KEY))
        self.worker.submit(request, on_result, self.is_cpu_only)

    def get_node(self, role: str) -> Node | None:
        return self.get_parameter_node().GetNodeReference(role)

    def get_nodes(self, role: str) -> list[Node]:
        parameter_node = self.get_parameter_node()
        indices = range(parameter_node.GetNumberOfNodeReferences(role))
        return list(filter(None, (parameter_node.GetNthNodeReference(role, i) for i in indices)))

    def set_nodes(self, role: str, nodes: Iterable[Node | None]) -> None:
        parameter_node = self.get_parameter_node()
        node_ids = [node.GetID() for node in nodes if node]
        with slicer.util.NodeModify(parameter_node):
            parameter_node.RemoveNodeReferenceIDs(role)
            for node_id in node_ids:
                parameter_node.AddNodeReferenceID(role, node_id)

    def add_node(self, node_type: str, name: str, location: Node | str) -> Node:
        """Create a `vtkMRML{node_type}Node`.

        Args:
            location: A node whose subject-hierarchy folder to use, or the name of a new folder.
        """
        node = slicer.mrmlScene.AddNewNodeByClass(f"vtkMRML{node_type}Node", name)
        if node.IsA("vtkMRMLDisplayableNode"):
            node.CreateDefaultDisplayNodes()
        hierarchy = slicer.mrmlScene.GetSubjectHierarchyNode()
        if isinstance(location, str):
            parent_item = hierarchy.CreateFolderItem(hierarchy.GetSceneItemID(), location)
        else:
            parent_item = hierarchy.GetItemParent(hierarchy.GetItemByDataNode(location))
        # The application creates an item for each new node.
        item = hierarchy.GetItemByDataNode(node) or hierarchy.CreateItem(parent_item, node)
        hierarchy.SetItemParent(item, parent_item)
        return node

    def ensure_node(self, role: str, node_type: str, name: str, location: Node | str) -> Node:
        """Return the node with `role`, renamed to `name`. `add_node` creates it if necessary."""
        if (node := self.get_node(role)) is None:
            node = self.add_node(node_type, name, location)
            self.set_nodes(role, [node])
        node.SetName(name)
        return node

    def remove_nodes(self, *roles: str) -> None:
        for role in roles:
            for node in self.get_nodes(role):
                slicer.mrmlScene.RemoveNode(node)
            self.set_nodes(role, [])
