# SPDX-License-Identifier: MIT
"""JSON that people may have edited: it is checked once, so that nothing later has to doubt it."""

import json
from typing import Any, TypeVar

from pydantic import JsonValue, TypeAdapter, ValidationError

Checked = TypeVar("Checked")
_OBJECT = TypeAdapter(dict[str, JsonValue])


def parse(text: str | bytes) -> dict[str, Any]:
    """Raises ValueError, with the cause."""
    try:
        # An escape can spell half a character, as in "\ud800", which no output could hold.
        whole = json.dumps(json.loads(text, strict=False), ensure_ascii=False).encode(errors="replace")
        return _OBJECT.validate_python(json.loads(whole))
    except (RecursionError, ValidationError):
        raise ValueError("not a JSON object, or nested too deeply") from None


def check(schema: TypeAdapter[Checked], document: dict[str, Any]) -> Checked:
    """Raises ValueError, with the first key that is wrong."""
    try:
        return schema.validate_python(document)
    except ValidationError as invalid:
        error = invalid.errors()[0]
        where = f"{'.'.join(map(str, error['loc'])):.200}: " if error["loc"] else ""
        raise ValueError(where + error["msg"].removeprefix("Value error, ")) from None
