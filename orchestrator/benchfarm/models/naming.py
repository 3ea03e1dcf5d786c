"""Names for what a model file leaves unnamed, so that a sweep can refer to it."""

import re


def dimension_name(input_name: str, axis: int) -> str:
    return "batch" if axis == 0 else re.sub(r"\W", "_", input_name) + f"_dim{axis}"
