"""Brings scaleprof/profile.schema.json up to date with the model: `python tests/make_schema.py`.

Descriptions are written in the schema itself, and are kept. A new field starts with the comment
that it has in the model.
"""

import dataclasses
import inspect
import json
import re
import sys
import types
import typing
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
SCHEMA = ROOT / "scaleprof" / "profile.schema.json"

_SCALARS = {
    float: {"type": "number", "minimum": 0},
    int: {"type": "integer"},
    bool: {"type": "boolean"},
    str: {"type": "string"},
}


def schema_text():
    from scaleprof._model import Profile
    from scaleprof._profile_json import FORMAT, VERSION

    old = json.loads(SCHEMA.read_text())
    models = []
    top = _object(Profile, old, models)
    marks = {
        name: {"description": old["properties"][name]["description"], "const": value}
        for name, value in {"format": FORMAT, "version": VERSION}.items()
    }
    top["required"] = [*marks, *top["required"]]
    top["properties"] = marks | top["properties"]
    definitions = {}
    for model in models:  # it grows as they refer to others
        definitions[model.__name__] = _object(model, old["$defs"].get(model.__name__, {}), models)
    heading = {
        "$schema": "https://json-schema.org/draft/2020-12/schema",
        "title": f"{FORMAT} profile, version {VERSION}",
    }
    return json.dumps(heading | top | {"$defs": definitions}, indent=2) + "\n"


def _object(model, old, models):
    schema = {"description": old.get("description") or _docstring(model), "type": "object"}
    if dataclasses.is_dataclass(model.__base__):
        schema["allOf"] = [_value(model.__base__, models)]
    hints = typing.get_type_hints(model)
    own = (each for each in dataclasses.fields(model) if each.name in model.__annotations__)
    fields = [each for each in own if each.compare]
    required, properties = [], {}
    for field in fields:
        described = old.get("properties", {}).get(field.name, {}).get("description")
        entry = {"description": described or _comment(model, field.name)}
        entry |= _value(hints[field.name], models)
        if field.default is not dataclasses.MISSING:
            entry["default"] = field.default
        elif field.default_factory is dataclasses.MISSING:
            required.append(field.name)
        properties[field.name] = entry
    return schema | {"required": required, "properties": properties}


def _value(hint, models):
    origin, arguments = typing.get_origin(hint), typing.get_args(hint)
    if origin in (types.UnionType, typing.Union):
        known = _value(arguments[0], models)
        if "type" in known:
            return known | {"type": [known["type"], "null"]}
        return {"anyOf": [known, {"type": "null"}]}
    if origin is list:
        return {"type": "array", "items": _value(arguments[0], models)}
    if origin is dict:
        return {"type": "object", "additionalProperties": _value(arguments[1], models)}
    if dataclasses.is_dataclass(hint):
        if hint not in models:
            models.append(hint)
        return {"$ref": f"#/$defs/{hint.__name__}"}
    return _SCALARS[hint]


def _docstring(model):
    is_made_up = model.__doc__.startswith(f"{model.__name__}(")
    return "" if is_made_up else model.__doc__


def _comment(model, name):
    found = re.search(rf"^ +{name}:.*?  # (.)(.*)", inspect.getsource(model), re.MULTILINE)
    return f"{found[1].upper()}{found[2]}." if found else ""


if __name__ == "__main__":
    sys.path.insert(0, str(ROOT))
    SCHEMA.write_text(schema_text())
