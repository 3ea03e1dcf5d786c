"""A device farm for benchmarking ML inference."""

from typing import TYPE_CHECKING, Any

from benchfarm.spec.errors import BadInput, FarmError
from benchfarm_agent import __version__

if TYPE_CHECKING:
    from benchfarm.api.running import submit

__all__ = ["BadInput", "FarmError", "__version__", "submit"]


def __getattr__(name: str) -> Any:
    if name != "submit":
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    # Late, so that `farm --help` does not pay for it.
    from benchfarm.api.running import submit

    return submit
