"""The failures that are not our bugs. None shows a traceback."""

import difflib
from collections.abc import Iterable, Iterator
from contextlib import contextmanager

Key = tuple[str | int, ...]


class FarmError(Exception):
    """The farm itself could not work."""


class Refused(FarmError):
    """The coordinator does not let this client in."""


class Overdue(FarmError):
    """A run has waited for longer than its user allows."""


class Taken(FarmError):
    """Another run was first to a device that this one chose as free."""


class FilesLost(FarmError):
    """The coordinator needs a run's files again."""


class MissingFile(FarmError):
    """The coordinator's cache has lost a file, or found it damaged."""

    def __init__(self, sha256: str) -> None:
        super().__init__(sha256)
        self.sha256 = sha256

    def __str__(self) -> str:
        return f"the file {self.sha256[:12]} is damaged or gone in the coordinator's cache"


class BadInput(Exception):
    """Something that the user must change. Nothing ran."""

    def __init__(self, message: str, mend: str | None = None, key: Key = (), source: str | None = None) -> None:
        super().__init__(message)
        self.message = message
        self.mend = mend
        self.key = key
        self.source = source  # Such as "sweep.yaml:14". The document that the key belongs to fills it in.

    def __str__(self) -> str:
        place = ", ".join(filter(None, [self.source, key_text(self.key)]))
        return "\n  ".join(filter(None, [self.message, place and f"at {place}", self.mend]))


@contextmanager
def at_key(key: Key) -> Iterator[None]:
    """Give this key to a BadInput that is raised inside without one."""
    try:
        yield
    except BadInput as error:
        if not error.key and error.source is None:
            error.key = key
        raise


def key_text(key: Key) -> str:
    return "".join(f"[{part}]" if isinstance(part, int) else f".{part}" for part in key).removeprefix(".")


def suggest(word: str, known: Iterable[str], what: str) -> str:
    """The nearest of `known`, then the whole list."""
    names = list(dict.fromkeys(known))
    if not names:
        return f"There are no {what}."
    by_lower_case = {name.lower(): name for name in names}
    close = difflib.get_close_matches(word.lower()[:100], by_lower_case, n=1)
    listing = f"The {what} are: {', '.join(names[:40])}{', …' if len(names) > 40 else ''}."
    return f'Did you mean "{by_lower_case[close[0]]}"? {listing}' if close else listing
