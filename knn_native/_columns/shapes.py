"""Groups texts by shape, which is the text with every digit replaced by 1.

A column of numbers or dates has few shapes. So a parser matches its pattern once for each shape, and NumPy extracts the
fields of all the texts that have it.
"""

import re
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from knn_native._columns.objects import encode_values
from knn_native._types import Array, Integers

MAX_SHAPE_LENGTH = 200  # characters; a longer text is not a number or a date
_BATCH_TEXTS = 1 << 16
_DIGITS_TO_ONES = bytes.maketrans(b"0123456789", b"1" * 10)


class ShapeGroup(NamedTuple):
    match: re.Match[str]  # the pattern's match of the shape
    indices: Integers  # positions of the texts that have this shape
    digits: Array  # a row for each text, with the value of each of its digits

    def get_digits(self, field: str) -> Array:
        """Return the digits within a named group of the pattern. An unmatched group has an empty span, so no digits."""
        shape = self.match.string
        start, stop = self.match.span(field)
        return self.digits[:, shape.count("1", 0, start) : shape.count("1", 0, stop)]

    def read_integers(self, field: str) -> Integers:
        """Return a named group's digits as integers, which are 0 if the group did not match."""
        return join_digits(self.get_digits(field))

    def read_microseconds(self, field: str) -> Integers:
        """Return a named group that holds the decimals of a second."""
        digits = self.get_digits(field)[:, :6]
        return np.asarray(join_digits(digits) * 10 ** (6 - digits.shape[1]))


def join_digits(digits: Array) -> Integers:
    """Return the integer that each row of digits represents. A row must have at most 18 digits."""
    integers = np.zeros(len(digits), np.int64)
    for column in digits.T:
        integers *= 10
        integers += column
    return integers


def match_shapes(texts: Sequence[str], patterns: Sequence[re.Pattern[str]]) -> Iterator[ShapeGroup]:
    """Yield the groups of texts whose shape, without padding, fully matches one of the patterns."""
    for start in range(0, len(texts), _BATCH_TEXTS):
        batch = texts[start : start + _BATCH_TEXTS]
        joined_texts = "\0".join(batch)
        if joined_texts.count("\0") >= len(batch):
            joined_texts = "\0".join([text.replace("\0", "\ufffd") for text in batch])
        yield from _match_batch(joined_texts, patterns, start)


def _match_batch(joined_texts: str, patterns: Sequence[re.Pattern[str]], first_index: int) -> Iterator[ShapeGroup]:
    # The digit of a unit such as m2 is not part of the number.
    for unit in ("m", "ft") if "m" in joined_texts or "ft" in joined_texts else ():
        joined_texts = (
            (joined_texts + "\0").replace(f"{unit}2\0", f"{unit}²\0").replace(f"{unit}3\0", f"{unit}³\0")[:-1]
        )
    encoded = joined_texts.encode(errors="replace")
    codes, shapes = encode_values(encoded.translate(_DIGITS_TO_ONES).split(b"\0"))
    lengths = np.array(list(map(len, shapes)))[codes] + 1
    offsets = lengths.cumsum() - lengths
    order = codes.astype(np.min_scalar_type(len(shapes))).argsort(kind="stable")
    boundaries = [0, *np.bincount(codes).cumsum().tolist()]
    characters = np.frombuffer(encoded, np.uint8)
    for code, shape in enumerate(shapes):
        stripped_shape = shape.decode().strip()
        if len(stripped_shape) > MAX_SHAPE_LENGTH:
            continue
        match = next(filter(None, (pattern.fullmatch(stripped_shape) for pattern in patterns)), None)
        if match is not None:
            indices = order[boundaries[code] : boundaries[code + 1]]
            positions = np.flatnonzero(np.frombuffer(shape, np.uint8) == ord("1"))
            digits = characters[positions[:, None] + offsets[indices]] - np.uint8(ord("0"))
            yield ShapeGroup(match, first_index + indices, digits.T)
