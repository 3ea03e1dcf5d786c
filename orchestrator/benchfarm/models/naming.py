"""Names for what a model file leaves unnamed, so that a sweep can refer to it."""

import re
from collections.abc import Sequence


def dimension_name(input_name: str, axis: int, sizes: Sequence[object], batched: bool) -> str:
    """`batched` says whether any input of the model has two axes or more. A lone vector is a signal, not a batch."""
    is_time_major = len(sizes) == 3 and sizes[1] == 1
    if axis == 0 and batched and not is_time_major:
        return "batch"
    return re.sub(r"\W", "_", input_name) + f"_dim{axis}"
