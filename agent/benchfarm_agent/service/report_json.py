"""A report as JSON that people can read."""

from __future__ import annotations

import json
from typing import Any

from google.protobuf.message import Message


def message_json(message: Message) -> str:
    return json.dumps(_plain(message), indent=2)


def _plain(value: Any) -> Any:
    """Unlike protobuf's own mapping, this keeps 64-bit numbers as numbers and spells out the samples."""
    if isinstance(value, Message):
        return {field.name: _plain(item) for field, item in value.ListFields()}
    if isinstance(value, bytes):
        return memoryview(value).cast("q").tolist()
    if isinstance(value, (str, int, float)):
        return value
    return dict(value) if hasattr(value, "items") else [_plain(item) for item in value]
