"""Reads the annotations of a user's code, some of which may not be valid at run time.

Since Python 3.14, a class's annotations are evaluated all at once when they are first read, and
see every attribute of the class, even a method that is defined below them.
"""

import builtins
import inspect
import re
import sys
from collections.abc import Callable, Container
from types import CellType, FunctionType
from typing import Any, ClassVar, ForwardRef, TypeAliasType, get_origin, get_type_hints

CLASS_VARIABLE = re.compile(r"\s*['\"]?(\w+\.)*ClassVar\b")


class AnnotationError(Exception):
    """The annotation of a field cannot be evaluated."""


if sys.version_info >= (3, 14):
    from annotationlib import Format, call_annotate_function, get_annotations

    def get_signature(function: Callable[..., Any]) -> inspect.Signature:
        """Return the signature of `function`, even if its annotations cannot be evaluated."""
        return inspect.signature(function, annotation_format=Format.FORWARDREF)

    def read_annotations(cls: type) -> dict[str, Any]:
        """Return the annotations of `cls` itself. One that fails is or contains a `ForwardRef`."""
        original_annotate = getattr(cls, "__annotate__", None)
        if not (isinstance(original_annotate, FunctionType) and original_annotate.__closure__):
            return get_annotations(cls, format=Format.FORWARDREF)
        # The compiler passes the class's attributes to `__annotate__` in the cell `__classdict__`.
        closure = tuple(
            CellType(_get_class_scope(cls)) if name == "__classdict__" else cell
            for name, cell in zip(
                original_annotate.__code__.co_freevars, original_annotate.__closure__, strict=True
            )
        )
        annotate = FunctionType(
            original_annotate.__code__, original_annotate.__globals__, closure=closure
        )
        return call_annotate_function(annotate, Format.FORWARDREF)

else:
    get_signature = inspect.signature
    read_annotations = inspect.get_annotations


def get_field_types(cls: type, excluded_names: Container[str]) -> dict[str, Any]:
    """Return the evaluated annotations of the public instance attributes of `cls` and its bases."""
    declarations = {
        name: (base, annotation)
        for base in reversed(cls.__mro__)
        for name, annotation in read_annotations(base).items()
        if not (name.startswith("_") or name in excluded_names)
    }
    field_types = {
        name: _evaluate_annotation(base, name, annotation)
        for name, (base, annotation) in declarations.items()
        if not _is_class_variable(annotation)
    }
    # A string may name `ClassVar` by an alias, which is detectable only once it is evaluated.
    return {name: hint for name, hint in field_types.items() if not _is_class_variable(hint)}


def _is_class_variable(annotation: Any) -> bool:
    if isinstance(annotation, ForwardRef):
        annotation = annotation.__forward_arg__
    if isinstance(annotation, str):
        return bool(CLASS_VARIABLE.match(annotation))
    return ClassVar in (annotation, get_origin(annotation))


def _evaluate_annotation(cls: type, name: str, annotation: Any) -> Any:
    wrapper_class = type(cls.__name__, (), {"__annotations__": {name: annotation}})
    local_names = {parameter.__name__: parameter for parameter in cls.__type_params__}
    local_names |= _get_class_scope(cls)
    try:
        return get_type_hints(wrapper_class, _get_globals(cls), local_names, include_extras=True)[
            name
        ]
    except Exception as error:
        raise AnnotationError(
            f"The annotation of {cls.__name__}.{name} cannot be evaluated: "
            f"{type(error).__name__}: {error}."
        ) from error


def _get_class_scope(cls: type) -> dict[str, Any]:
    """Return the attributes of `cls` that its annotations see.

    Only a nested type, a type alias or an upper-case constant shadows a name of the module, and
    nothing shadows a built-in.
    """
    return {
        name: value
        for name, value in vars(cls).items()
        if not hasattr(builtins, name)
        and (
            name not in _get_globals(cls)
            or name.isupper()
            or isinstance(value, type | TypeAliasType)
            or get_origin(value) is not None
        )
    }


def _get_globals(cls: type) -> dict[str, Any]:
    return getattr(sys.modules.get(cls.__module__), "__dict__", {})
