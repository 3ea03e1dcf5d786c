"""A sweep or inventory as the user gave it, able to say on which line a key stands."""

import os
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, TypeVar

from pydantic import BaseModel, ValidationError

from benchfarm.spec import yaml_tree
from benchfarm.spec.errors import BadInput, Key

Source = str | os.PathLike[str] | Mapping[str, Any]
Model = TypeVar("Model", bound=BaseModel)

_EXPECTED = {
    "int": "a whole number", "float": "a number", "finite": "a finite number", "bool": "true or false",
    "string": "text", "list": "a list", "tuple": "a list", "dict": "`key: value` lines", "model": "`key: value` lines",
}  # fmt: skip


@dataclass
class Document:
    data: Any
    folder: Path  # What its paths are relative to.
    name: str | None = None
    overridden: dict[Key, str] = field(default_factory=dict)  # Keys that came from elsewhere, and from where.

    @classmethod
    def load(cls, source: Source, what: str) -> "Document":
        if isinstance(source, Mapping):
            return cls(dict(source), Path.cwd())
        if not isinstance(source, str | os.PathLike):
            raise BadInput(f"the {what} must be a path or a dict, not a {type(source).__name__}")
        path = Path(source).expanduser()
        try:
            with path.open("rb") as file:
                content = file.read(yaml_tree.MAX_BYTES + 1)
        except OSError as error:
            mend = "Check the path. `farm init` writes a starter sweep." if what == "sweep" else "Check the path."
            raise BadInput(f"cannot read the {what} {source}: {error.strerror}", mend) from None
        return cls(yaml_tree.parse(content, str(source)), path.absolute().parent, str(source))

    def path(self, text: str) -> Path:
        return self.folder / os.path.expanduser(text)  # noqa: PTH111  (Path's raises on an unknown user)

    def validate(self, model: type[Model]) -> Model:
        with self.locating():
            try:
                return model.model_validate({} if self.data is None else self.data)
            except ValidationError as error:
                raise explain(error) from None

    @contextmanager
    def locating(self) -> Iterator[None]:
        """Give a BadInput that is raised inside its file and line."""
        try:
            yield
        except BadInput as error:
            if error.source is None:
                error.key, error.source = self._locate(error.key)
            raise

    def _locate(self, key: Key) -> tuple[Key, str | None]:
        node, line = self.data, 1
        found: Key = ()
        for part in key:
            # A part that the file lacks was implied: one value for a list, or a path for a whole entry.
            if (isinstance(node, dict) and part in node) or (isinstance(node, list) and isinstance(part, int)):
                line = getattr(node, "lines", {}).get(part, line)
                node, found = node[part], (*found, part)  # type: ignore[index]
        for prefix, origin in self.overridden.items():
            if found[: len(prefix)] == prefix:
                return found, origin
        return found, self.name and f"{self.name}:{line}"


def explain(error: ValidationError) -> BadInput:
    first = error.errors()[0]
    key, context = first["loc"], first.get("ctx", {})
    if first["type"] == "refused":
        return BadInput(context["message"], context["mend"], (*key, *context["key"]))
    if first["type"] == "missing":
        return BadInput(f'"{key[-1]}" is missing', f"Add `{key[-1]}:`.", key)
    given = first["input"]
    shown = {list: "a list", dict: "a mapping"}.get(next((t for t in (list, dict) if isinstance(given, t)), str))
    shown = shown or ("nothing" if given is None else f'"{str(given)[:80]}"')
    name = next((part for part in reversed(key) if isinstance(part, str)), "the file")
    expected = _EXPECTED.get(first["type"].split("_")[0]) if first["type"] != "string_too_short" else None
    if expected and isinstance(given, str) and "," in given and expected != "text":
        return BadInput(
            f"{name} must be {expected}, not {shown}", f"For several, write [{given}] or repeat the option.", key
        )
    if expected:
        return BadInput(f"{name} must be {expected}, not {shown}", f"Write {expected} here.", key)
    return BadInput(f"{name} cannot be {shown}", first["msg"].replace("Input should", "It must") + ".", key)
