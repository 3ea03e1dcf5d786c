"""Deciding the values of one input: the sweep's, or ones that the graph is known to accept."""

import math
import re
from typing import Any

from pydantic import TypeAdapter, ValidationError

from benchfarm.plan.shapes import Sizes, shape_text
from benchfarm.spec.errors import BadInput
from benchfarm.spec.fields import Whole
from benchfarm.spec.job import Feed
from benchfarm.spec.model import InputInfo, StoredArray
from benchfarm.spec.sweep import InputSpec


class NeedsValues(Exception):
    """An input that cannot be guessed. The text continues "input NAME …"."""

    def __init__(self, reason: str, key: str) -> None:
        super().__init__(reason)
        self.key = key


def value_shape(value: Any) -> list[int]:
    if not isinstance(value, list):
        return []
    inner = [value_shape(item) for item in value]
    if any(shape != inner[0] for shape in inner):
        raise BadInput("the rows of this value differ in length", "Give every row the same length.")
    return [len(value), *(inner[0] if inner else [])]


def plan_feed(info: InputInfo, spec: InputSpec, stored: StoredArray | None, sizes: Sizes) -> Feed:
    if info.shape is None:
        raise NeedsValues("has no shape in the file", "shape" if info.dtype else "shape and .dtype")
    # With a real type on a quantised input, or none, the sweep's numbers are real ones.
    real = info.quantization is not None and spec.dtype != info.dtype
    if spec.dtype and info.dtype not in (None, spec.dtype) and not (real and "float" in spec.dtype):
        raise BadInput(f'input "{info.name}" is {info.dtype}, not {spec.dtype}', "Remove dtype.")
    dtype = info.dtype or spec.dtype or (stored.dtype if stored else "float32")
    feed = Feed(name=info.name, dtype=dtype, shape=sizes.shape(info), source="range", given=True)
    if stored:
        real = info.quantization is not None and "float" in stored.dtype
        _check_file(feed, stored, real)
        feed.source, feed.values = "file", stored.sha256
    elif spec.value is not None:
        if isinstance(spec.value, list) and math.prod(value_shape(spec.value)) != math.prod(feed.shape):
            message = f'this value has the shape {value_shape(spec.value)}, but input "{info.name}" has {feed.shape}'
            raise BadInput(message, "Give every element, or one value for all.")
        feed.source, feed.values = "value", _typed(spec.value, "float64" if real else dtype)
    elif spec.range:
        feed.values = _given_range(spec.range, "float64" if real else dtype)
    else:
        return _guess(feed, info, sizes)
    feed.quantization = info.quantization if real else None
    return feed


def _guess(feed: Feed, info: InputInfo, sizes: Sizes) -> Feed:
    uses = {use.kind: use for use in info.uses}
    if "shape" in uses:
        # A guess might well run, and would then time some other amount of work.
        raise NeedsValues(f"sets a shape or a count (in {uses['shape'].operator}), so it cannot be guessed", "value")
    feed.given = False
    name = feed.name.lower()
    if feed.dtype == "string":
        feed.source = "numerals" if "number" in uses else "words"
    elif re.search(r"(attention|attn|input|pixel)_?mask", name):
        feed.source, feed.values = "value", 1
    elif re.search(r"(token_type|segment)_ids", name):
        feed.source, feed.values = "value", 0
    elif "float" in feed.dtype:
        feed.values = [0, 1]
    elif "index" in uses and not info.quantization:
        bound = min(sizes.size(use.bound) for use in info.uses if use.kind == "index")
        feed.values = [0, max(1, min(bound, _limits(feed.dtype)[1]))]
    elif "divisor" in uses:
        feed.values = [1, 10]
    else:
        feed.values = list(_limits(feed.dtype) if info.quantization or feed.dtype.endswith("int8") else (0, 2))
        feed.is_calibrated = info.quantization is not None
    return feed


def _limits(dtype: str) -> tuple[float, float]:
    """With the upper end left out."""
    if "float" in dtype:
        highest = {"float16": 65520, "float64": math.inf}.get(dtype, 3.39e38)
        return -highest, highest
    bits = 1 if dtype == "bool" else int(dtype.partition("int")[2])
    return (-(2 ** (bits - 1)), 2 ** (bits - 1)) if dtype.startswith("int") else (0, 2**bits)


def _given_range(ends: list[float], dtype: str) -> list[Any]:
    if dtype == "string":
        raise BadInput("a range cannot fill a string input", "Give value or file.")
    low, high = ends if "float" in dtype else map(math.ceil, ends)
    if not _limits(dtype)[0] <= low < high <= _limits(dtype)[1]:
        raise BadInput(f"this range does not fit {dtype}", "Keep it within [{}, {}).".format(*_limits(dtype)))
    return [low, high]


def _typed(value: Any, dtype: str) -> Any:
    kind: Any = {"bool": bool, "string": str}.get(dtype, float if "float" in dtype else Whole)
    adapter = TypeAdapter(kind, config={"coerce_numbers_to_str": True, "allow_inf_nan": False})

    def convert(item: Any) -> Any:
        if isinstance(item, list):
            return [convert(inner) for inner in item]
        try:
            typed = adapter.validate_python(item)
        except ValidationError:
            typed = None
        if typed is None or (dtype not in ("bool", "string") and not _limits(dtype)[0] <= typed < _limits(dtype)[1]):
            raise BadInput(f'"{item}" is not a value of the type {dtype}', "Give one that the input can hold.")
        return typed

    return convert(value)


def _check_file(feed: Feed, stored: StoredArray, real: bool) -> None:
    if stored.size != math.prod(feed.shape):
        message = f'the file holds {stored.size} values, but input "{feed.name}" has the shape {shape_text(feed.shape)}'
        raise BadInput(message, "Check the file, or set the input's shape.")
    kinds = [re.sub(r"^(u|b(?=f))|\d+", "", dtype) for dtype in (stored.dtype, feed.dtype)]
    if kinds[0] != kinds[1] and not real and kinds not in (["int", "float"], ["bool", "float"], ["bool", "int"]):
        raise BadInput(
            f'the file holds {stored.dtype}, but input "{feed.name}" is {feed.dtype}', f"Save it as {feed.dtype}."
        )
