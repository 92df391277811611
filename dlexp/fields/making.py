"""Build the `Kind` objects that decode a dataset's fields."""

from dataclasses import replace
from pkgutil import resolve_name

from dlexp.errors import UsageError, describe
from dlexp.fields.base import Kind, Setting
from dlexp.fields.naming import KINDS


def make_kinds(setting: Setting) -> list[Kind]:
    """Return the kinds for all of `setting.fields`, in the order of those fields.

    Each field gets its own kind, unless the kind of another field has it among its `followers`.
    """
    classes = {field.kind: _kind_class(field.kind) for field in setting.fields}
    waiting = sorted(setting.fields, key=lambda field: not classes[field.kind].followers)
    kinds = []
    while waiting:
        first, *others = waiting
        kind = classes[first.kind]
        own = (first, *(field for field in others if field.kind in kind.followers))
        waiting = [field for field in others if field.kind not in kind.followers]
        made = kind(replace(setting, fields=own))
        kinds.append(_for_lists(made) if made.declared.get("list") else made)
    return sorted(kinds, key=lambda kind: setting.fields.index(kind.setting.fields[0]))


def _for_lists(kind: Kind) -> Kind:
    from dlexp.fields.several import Several  # It imports torch.

    return kind if kind.is_the_users else Several(kind)


def _kind_class(name: str) -> type[Kind]:
    """Return the class for a built-in kind's name, or for an import path."""
    try:
        found = resolve_name(KINDS.get(name, name))
    except Exception as error:
        raise UsageError(f"Cannot import the kind {name}: {describe(error)}") from None
    if not (isinstance(found, type) and issubclass(found, Kind)):
        raise UsageError(f"{name} is no subclass of dlexp.fields.Kind.")
    return found
