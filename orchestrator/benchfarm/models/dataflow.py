"""Following an input through a graph, to learn which values it may take."""

import math
from collections import defaultdict

from benchfarm.spec.model import InputInfo, Use

# Masks and ids also reach shape operands, by way of sums. Only an input this small is taken to be a size itself.
_MAX_SHAPE_ELEMENTS = 16


class Dataflow:
    def __init__(self) -> None:
        self._next: dict[object, list[tuple[object, bool]]] = defaultdict(list)
        self._uses: dict[object, list[Use]] = defaultdict(list)

    def moves(self, source: object, target: object) -> None:
        """The target holds the source's values, rearranged."""
        self._next[source].append((target, True))

    def computes(self, source: object, target: object) -> None:
        self._next[source].append((target, False))

    def uses(self, tensor: object, use: Use) -> None:
        self._uses[tensor].append(use)

    def annotate(self, tensor: object, info: InputInfo) -> None:
        sizes = [size for size in info.shape or () if isinstance(size, int)]
        is_whole = "int" in (info.dtype or "")
        # A batch of lengths is small; ids of a dynamic length are not.
        dynamic = len(info.shape or ()) - len(sizes)
        is_small = math.prod(sizes) <= _MAX_SHAPE_ELEMENTS and dynamic <= is_whole
        is_small |= is_whole and len(sizes) == 1 and not dynamic
        pending, seen = [(tensor, True)], {(tensor, True)}
        while pending:
            current, unchanged = pending.pop()
            for use in self._uses[current]:
                if use.kind == "index" and not unchanged:
                    info.uses.append(Use("index", use.operator))  # After arithmetic the bound says nothing.
                elif use.kind != "shape" or (is_small and info.dtype != "bool"):
                    info.uses.append(use)
            steps = {(target, unchanged and exact) for target, exact in self._next[current]} - seen
            seen |= steps
            pending.extend(sorted(steps, key=str))
