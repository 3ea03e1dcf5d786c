"""From the entries of `models:` to files that are named, hashed and inspected."""

import glob
import hashlib
import os
from collections import Counter
from dataclasses import dataclass
from pathlib import Path, PurePosixPath

from benchfarm.models import downloads, formats
from benchfarm.spec.document import Document
from benchfarm.spec.errors import BadInput, Key, at_key, suggest
from benchfarm.spec.model import Model, ModelInfo
from benchfarm.spec.result import JobError, ModelFacts
from benchfarm.spec.sweep import ModelSpec
from benchfarm_agent.files import leads_out
from benchfarm_agent.rpc.chunks import file_sha256
from benchfarm_agent.service.artifact_cache import ArtifactCache


@dataclass(frozen=True)
class _Found:
    spec: ModelSpec
    key: Key
    place: str  # Its path from the sweep, or its URL's.
    path: Path | None  # None until it is downloaded.
    listed: bool  # By itself, not through a glob or a folder.


def resolve_models(specs: list[ModelSpec], document: Document, cache: ArtifactCache) -> list[Model]:
    found: list[_Found] = []
    for index, spec in enumerate(specs):
        with at_key(("models", index, "path")):
            found += _expand(spec, ("models", index), document)
    found = _without_repeats(found)
    models = []
    for each, name in zip(found, _names(found), strict=True):
        with at_key((*each.key, "path")):
            try:
                models.append(_read(each, name, cache))
            except PermissionError as error:
                raise BadInput(f"cannot read {error.filename}: {error.strerror}", "Check its permissions.") from None
    return models


def _expand(spec: ModelSpec, key: Key, document: Document) -> list[_Found]:
    if downloads.is_url(spec.path):
        return [_Found(spec, key, downloads.url_path(spec.path), None, listed=True)]
    path = document.path(spec.path)
    listed = path.is_file()
    paths = [path] if listed else _search(spec.path, document)
    if len(paths) > 1 and (spec.name or spec.sha256):
        single = "name" if spec.name else "sha256"
        raise BadInput(f"{single} fits one file, but {len(paths)} match", "List them one by one.", (*key, single))
    return [_Found(spec, key, os.path.relpath(each, document.folder), each, listed) for each in paths]


def _search(text: str, document: Document) -> list[Path]:
    path = document.path(text)
    if path.is_dir():
        root, pattern, nothing = path, "**", f"the folder {path} holds no model"
    elif glob.has_magic(text):
        root, pattern, nothing = document.folder, str(Path(text).expanduser()), f"{text} matches no model"
    else:
        siblings = sorted(each.name for each in path.parent.glob("*")) if path.parent.is_dir() else []
        hint = "Separate folders with /." if "\\" in text else suggest(path.name, siblings, "files in that folder")
        raise BadInput(f"there is no file {path}", f"Paths are relative to {document.folder}. {hint}")
    matches = [root / match for match in sorted(glob.glob(pattern, root_dir=root, recursive=True))]  # noqa: PTH207
    models = [each for each in matches if each.is_file() and formats.detect(each, each.name)]
    if not models:
        raise BadInput(nothing, f"Paths are relative to {document.folder}. The formats are {formats.KNOWN_FORMATS}.")
    return models


def _without_repeats(found: list[_Found]) -> list[_Found]:
    """A file's own entry replaces its match in a glob, and an exact repeat counts once."""
    listed = {each.place for each in found if each.listed and not each.spec.name}
    kept: dict[tuple[str, str], _Found] = {}
    for each in found:
        if each.listed or each.place not in listed:
            source = each.place if each.path else each.spec.path
            kept.setdefault((source, each.spec.model_dump_json(exclude={"path"})), each)
    return list(kept.values())


def _names(found: list[_Found]) -> list[str]:
    short = [each.spec.name or PurePosixPath(each.place).stem for each in found]
    counts = Counter(short)
    names = [name if counts[name] == 1 or f.spec.name else f.place for f, name in zip(found, short, strict=True)]
    seen = set()
    for each, name in zip(found, names, strict=True):
        if name in seen:
            raise BadInput(f'two models are called "{name}"', "Give each its own `name`.", (*each.key, "name"))
        seen.add(name)
    return names


def _read(found: _Found, name: str, cache: ArtifactCache) -> Model:
    spec, file_name = found.spec, PurePosixPath(found.place).name
    path = found.path or downloads.download(spec.path, spec.sha256, cache)
    files = {file_name: (file_sha256(path), path)}
    if spec.sha256 not in (None, files[file_name][0]):
        message = f"the SHA-256 of {found.place} is {files[file_name][0]}, not the pinned one"
        raise BadInput(message, "Fetch the right file, or update the pin.", (*found.key, "sha256"))
    format_ = formats.detect(path, file_name)
    if format_ is None:
        raise BadInput(f"{found.place} is not a model", f"The formats are {formats.KNOWN_FORMATS}.")
    info = formats.inspect(path, file_name, format_)
    if info.runs_code and not spec.trust:
        message = "loading it would run code from the file; set `trust: true` on the model if you trust its author"
        info = ModelInfo(info.format, error=JobError(kind="model", phase="load", message=message))
    for side_name in info.side_files:
        side = _side_file(found, side_name, cache)
        files[str(PurePosixPath(side_name))] = (file_sha256(side), side)
    digests = [sha256 for sha256, _ in files.values()]
    sha256 = digests[0] if len(digests) == 1 else hashlib.sha256("".join(digests).encode()).hexdigest()
    size_bytes = sum(each.stat().st_size for _, each in files.values())
    facts = ModelFacts(name=name, source_sha256=sha256, sha256=sha256, format=info.format, size_bytes=size_bytes)
    return Model(spec, found.key, facts, info, files)


def _side_file(found: _Found, name: str, cache: ArtifactCache) -> Path:
    if leads_out(name):
        message = f"{found.place} keeps weights in {name}, outside its own folder"
        raise BadInput(message, "Save it again with its side files beside it.")
    if found.path is None:
        return downloads.download(downloads.sibling(found.spec.path, name), None, cache)
    side = found.path.parent / name
    if not side.is_file():
        raise BadInput(f"{found.place} keeps weights in {name}, which is missing", f"Put it at {side}.")
    return side
