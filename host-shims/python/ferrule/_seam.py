"""Finding which of the names that a shim uses its host lacks."""

import importlib


def has_field(kind: object, name: str) -> bool:
    return hasattr(kind, name) or name in getattr(kind, "__dataclass_fields__", ())


def _missing_from(module_name: str, needed: dict[str, str]) -> list[str]:
    try:
        module = importlib.import_module(module_name)
    except ImportError as error:
        return [f"{module_name} ({error})"]
    missing = []
    for name, attributes in needed.items():
        if not hasattr(module, name):
            missing.append(f"{module_name}.{name}")
            continue
        for attribute in attributes.split():
            if not any(has_field(getattr(module, name), each) for each in attribute.split("|")):
                missing.append(f"{name}.{attribute}")
    return missing


def missing(needed: dict[str, dict[str, str]]) -> list[str]:
    """`needed` is {module: {object: the attributes that it must have}}. "a|b" needs either."""
    return [name for each in needed.items() for name in _missing_from(*each)]
