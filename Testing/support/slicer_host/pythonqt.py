"""PySide6 objects that accept only what PythonQt accepts."""

import inspect
import sys
from enum import Enum

import shiboken6
from PySide6 import QtCore, QtGui, QtWidgets

handler_errors = []
"""PythonQt only prints what a handler raises. Tests fail if this list is not empty."""

_ACCEPTED_TYPES = {"int": (int,), "double": (int, float), "bool": (bool, int), "QString": (str,)}
_WRAPPED_CLASSES = (
    QtCore.QObject,
    QtWidgets.QListWidgetItem,
    QtGui.QBrush,
    QtGui.QColor,
    QtCore.QUrl,
)
_ENUM_ARGUMENTS = {
    "setCheckState": QtCore.Qt.CheckState,
    "open": QtCore.QIODevice.OpenModeFlag,
    "setOverrideCursor": QtCore.Qt.CursorShape,
}


def wrap(value):
    if isinstance(value, Enum):
        return value.value
    if isinstance(value, list):
        return tuple(map(wrap, value))
    return Wrapper(value) if isinstance(value, _WRAPPED_CLASSES) else value


def unwrap(value):
    return object.__getattribute__(value, "_native") if isinstance(value, Wrapper) else value


def wrap_callable(function, name=""):
    def call(*arguments, **keywords):
        if keywords:
            raise ValueError(f"PythonQt takes no keyword arguments: {name}({keywords})")
        arguments = [unwrap(argument) for argument in arguments]
        if name in _ENUM_ARGUMENTS:
            arguments[-1] = _ENUM_ARGUMENTS[name](arguments[-1])
        return wrap(function(*arguments))

    return call


def _wrap_handler(function, argument_count):
    """Pass as many of a signal's arguments as the function has positional parameters."""
    parameters = inspect.signature(function).parameters.values()
    if not any(parameter.kind is parameter.VAR_POSITIONAL for parameter in parameters):
        argument_count = min(
            argument_count,
            sum(parameter.kind is not parameter.KEYWORD_ONLY for parameter in parameters),
        )

    return lambda *arguments: function(*map(wrap, arguments[:argument_count]))


def record_errors():
    """Qt's and VTK's handlers both report through this hook."""

    def record_error(*error):
        handler_errors.append(error[1])
        sys.__excepthook__(*error)

    sys.excepthook = record_error


class Wrapper:
    def __init__(self, instance):
        object.__setattr__(self, "_native", instance)

    def __eq__(self, other):
        return unwrap(self) is unwrap(other)

    def __hash__(self):
        return id(unwrap(self))

    def _describe_property(self, name):
        """Return the type name, writability and Qt name of the property `name`, or None."""
        instance = unwrap(self)
        if not shiboken6.isValid(instance):
            raise ValueError(f"Trying to use '{name}' of a destroyed object")
        if name in getattr(instance, "PROPERTIES", {}):
            return instance.PROPERTIES[name], True, None
        if isinstance(instance, QtCore.QObject):
            name, meta_object = "objectName" if name == "name" else name, instance.metaObject()
            if (index := meta_object.indexOfProperty(name)) >= 0:
                return (
                    meta_object.property(index).typeName(),
                    meta_object.property(index).isWritable(),
                    name,
                )
        return None

    def __getattr__(self, name):
        instance = unwrap(self)
        if description := self._describe_property(name):  # a property hides its getter
            return wrap(
                instance.property(description[2]) if description[2] else getattr(instance, name)
            )
        # CTK's and Slicer's classes add only their slots to those of the Qt base class.
        qt_class = next(
            base for base in type(instance).__mro__ if base.__module__.startswith("PySide6")
        )
        is_exposed = name in getattr(instance, "SLOTS", ()) or hasattr(qt_class, name)
        if not is_exposed or isinstance(getattr(instance, name), QtCore.SignalInstance):
            raise AttributeError(f"{type(instance).__name__} has no attribute named '{name}'")
        return wrap_callable(getattr(instance, name), name)

    def __setattr__(self, name, value):
        type_name, is_writable, qt_name = self._describe_property(name) or (None, False, None)
        if not is_writable:
            raise AttributeError(f"'{name}' is not a writable property of {self.className()}")
        if not isinstance(value, _ACCEPTED_TYPES.get(type_name, object)):
            raise AttributeError(f"Property '{name}' of type {type_name} does not accept {value!r}")
        if qt_name:
            unwrap(self).setProperty(qt_name, unwrap(value))
        else:
            setattr(unwrap(self), name, value)

    def className(self):
        return type(unwrap(self)).__name__

    def connect(self, signature, function):
        instance, (name, _, arguments) = unwrap(self), signature.rstrip(")").partition("(")
        is_known = signature in getattr(instance, "SIGNALS", ())
        if not is_known and instance.metaObject().indexOfSignal(signature) < 0:
            handler_errors.append(ValueError(f"{self.className()} has no signal {signature}"))
            return False
        signal = getattr(instance, name)
        signal = signal[bool] if arguments == "bool" else signal
        signal.connect(_wrap_handler(function, len(arguments.split(",")) * bool(arguments)))
        return True


class ClassWrapper:
    """A Qt class as PythonQt shows it: enums are integers, and calls take no keywords."""

    def __init__(self, qt_class):
        self._class = qt_class

    def __call__(self, *arguments, **keywords):
        return wrap_callable(self._class)(*arguments, **keywords)

    def __getattr__(self, name):
        value = getattr(self._class, name)
        if isinstance(value, type):
            raise AttributeError(f"PythonQt has no scoped enum '{name}'")
        return wrap(value) if isinstance(value, Enum) else wrap_callable(value, name)
