"""Which wheels a board gets, and in which folders."""

from collections.abc import Sequence
from contextlib import suppress

from benchfarm.fleet.install.board import Platform
from benchfarm.fleet.install.entries import RUNTIMES, Entries
from benchfarm.fleet.install.wheels import NoWheels, Part, Wheelhouse
from benchfarm_agent.setup import release
from benchfarm_agent.setup.survey import PROTECTED

AGENT_LIBRARIES = ("grpcio>=1.62", "nvidia-ml-py>=12", "protobuf>=4.25", "psutil>=5.9")
# It has the import name of the CPU build, and the two overwrite each other's files.
_GPU_BUILD = "onnxruntime-gpu"


def gather_parts(house: Wheelhouse, platform: Platform, entries: Entries) -> tuple[dict[str, Part], list[str]]:
    """The parts by folder, and notes for the user."""
    parts, notes = {release.LIBRARIES: house.unpack(platform, AGENT_LIBRARIES, {})}, []
    requirements = ["numpy", *(package.requirement for package in entries.packages if package.name != _GPU_BUILD)]
    named = {package.name for package in entries.packages if package.name != _GPU_BUILD}
    for backend in entries.backends:
        runtime = RUNTIMES[backend]
        if not any(module in platform.modules or named.intersection(PROTECTED[module]) for module in runtime.modules):
            try:
                requirements += _first_that_fits(house, platform, runtime.choices)
            except NoWheels:
                if not entries.is_default:
                    raise
                notes.append(f"{backend} has no wheel for {platform}")
    parts[f"{release.RUNTIMES}default"] = _beside_the_boards_own(house, platform, requirements)
    if gpu_build := [package.requirement for package in entries.packages if package.name == _GPU_BUILD]:
        limits = [package.requirement for package in entries.packages if package.name == "numpy"]
        parts[release.RUNTIMES + _GPU_BUILD] = _beside_the_boards_own(house, platform, ["numpy", *gpu_build, *limits])
    return parts, notes


def _first_that_fits(house: Wheelhouse, platform: Platform, choices: Sequence[Sequence[str]]) -> Sequence[str]:
    errors = []
    for choice in choices:
        try:
            house.unpack(platform, choice, {})
        except NoWheels as error:
            errors.append(error)
        else:
            return choice
    if errors:
        raise errors[0]
    return ()


def _beside_the_boards_own(house: Wheelhouse, platform: Platform, requirements: Sequence[str]) -> Part:
    """Built on the board's numpy and runtimes if it can be. Else whole, and the board then keeps it apart."""
    with suppress(NoWheels):
        part = house.unpack(platform, requirements, platform.packages)
        if not any((part.folder / module).exists() for module in platform.modules):
            return part
    # A vendor's wheel for a board with numpy 1 is built for numpy 1, and seldom says so.
    if platform.packages.get("numpy", "").startswith("1."):
        with suppress(NoWheels):
            return house.unpack(platform, [*requirements, "numpy<2"], {})
    return house.unpack(platform, requirements, {})
