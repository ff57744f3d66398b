"""What both Slicer modules save in a scene. `storage.scene_parameters` defines the stored keys."""

from dataclasses import dataclass

# Scenes store the texts of combo boxes, so changing one needs a migration.
DEVICES = AUTOMATIC_DEVICE, CPU_DEVICE = ("automatic", "CPU")


@dataclass(frozen=True)
class ModuleSettings:
    """The values of a module's widgets. Each field is edited by the widget of the same name."""

    device: str = AUTOMATIC_DEVICE
