"""The base class of networks whose settings are stored in weights files."""

from collections.abc import Mapping
from typing import Any, ClassVar, Self

from torch import nn


class StorableNetwork(nn.Module):
    """A weights file holds such a network's settings, and its arrays by their attribute names.

    Constructor parameters may be renamed. The keys of `STORED_SETTINGS` and the names of layers
    are part of the file format.
    """

    STORED_SETTINGS: ClassVar[Mapping[str, str]]
    """Maps each stored key to the constructor parameter that it sets."""

    @classmethod
    def from_settings(cls, settings: Mapping[str, Any], *arguments: Any) -> Self:
        """Construct the network from positional `arguments` and `settings` with stored keys.

        Raises:
            KeyError: `settings` has a key that is not in `STORED_SETTINGS`.
        """
        keywords = {cls.STORED_SETTINGS[key]: value for key, value in settings.items()}
        return cls(*arguments, **keywords)
