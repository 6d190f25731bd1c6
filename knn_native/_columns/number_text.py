"""Parses numbers as spreadsheets show them: with a decimal comma, thousands separators, a currency, a unit or brackets.

Each text is parsed under both decimal marks. 1,234 and 1.234 are valid under both, so the caller chooses the mark.
"""

import re
import unicodedata
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from knn_native._columns.shapes import ShapeGroup, join_digits, match_shapes
from knn_native._types import Array, Booleans, Floats, Integers

DECIMAL_MARKS = (".", ",")
OTHER_MARK = {".": ",", ",": "."}
_SIGN = "[-+\u2212\u2013]"
_SYMBOL = "[$\u00a2-\u00a5\u058f\u060b\u09f3\u0e3f\u17db\u20a0-\u20c0\ufdfc\ufe69\uff04\uffe0\uffe1\uffe5\uffe6]"
_CURRENCY = rf"[A-Z]{{0,3}}{_SYMBOL}|[A-Z]{{3}}\s|(?:kr|Rs|Fr)\.?"
_UNIT_WORD = r"(?:[^\W\d_]|°)(?:[^\W\d_]|[°/]){0,9}\.?"
# A full stop before a space and a word does not end a number, since "1. Married" is a numbered label.
_PATTERNS = [
    re.compile(
        rf"(?P<sign>{_SIGN}?)\s?(?P<prefix>{_CURRENCY})?\s?(?P<open>\(?)(?P<inner>{_CURRENCY})?\s?(?P<late_sign>{_SIGN}?)"
        r"(?P<digits>1{1,3}(?:[\s'\u2019]111)+(?:[.,]1+)?|[.,]?1(?:[1.,]*1)?(?:\.(?!\s[^\W\d_]))?)"
        rf"(?:[eE](?P<exponent_sign>{_SIGN}?)(?P<exponent>1{{1,4}}))?(?P<close>\)?)"
        rf"\s?(?P<suffix>%|{_SYMBOL}|(?:(?i:sq|cu|square|cubic|fl)\.? )?{_UNIT_WORD})?(?P<end>[-\u2212\u2013)]?)"
    ),
    re.compile(rf"(?P<zero_currency>{_SYMBOL})\s*[-\u2212\u2013]"),  # zero in accounting format
]
_GRAMMARS = {
    mark: re.compile(rf"(?:1*|1{{1,3}}(?:[{other_mark}]111)+|11?(?:[{other_mark}]11)+[{other_mark}]111)(?:[{mark}]1*)?")
    for mark, other_mark in OTHER_MARK.items()
}
_SCALE_EXPONENTS = {"k": 3, "m": 6, "mm": 6, "mn": 6, "b": 9, "bn": 9}  # of the suffixes of an amount of money
_POWERS_OF_TEN = np.array([float(10**exponent) for exponent in range(23)])  # all exact in float64


class ParsedNumbers(NamedTuple):
    """Each array has an entry for each text."""

    values: dict[str, Floats]  # under each decimal mark; NaN if the text is not a number under it
    has_mark: dict[str, Booleans]
    unit_codes: Integers
    units: list[str]  # the first is "", for no unit
    has_attached_unit: Booleans  # letters follow the digits directly, as in 5kg or 2nd

    def find_valid(self) -> Booleans:
        return ~(np.isnan(self.values["."]) & np.isnan(self.values[","]))

    def find_ambiguous(self) -> Booleans:
        """Return which texts are different numbers under the two decimal marks."""
        return (self.values["."] < self.values[","]) | (self.values["."] > self.values[","])

    def count_unambiguous_texts(self) -> dict[str, int]:
        """Return, for each decimal mark, the number of texts that are valid only under it."""
        is_valid = {mark: ~np.isnan(values) for mark, values in self.values.items()}
        return {mark: int((is_valid[mark] & ~is_valid[other_mark]).sum()) for mark, other_mark in OTHER_MARK.items()}

    def is_grouping_mark(self, mark: str) -> bool:
        """Return whether `mark` groups thousands. A format with three decimals, as in 1,050, would not write 640."""
        grouped_values = self.values[OTHER_MARK[mark]]
        unmarked_values = np.abs(grouped_values[~self.has_mark[mark]])
        unmarked_values = unmarked_values[unmarked_values > 0]  # any format may write a bare 0
        return bool(
            len(unmarked_values)
            and unmarked_values.max() < 1000
            and (grouped_values[self.has_mark[mark]] % 10 == 0).any()
        )


def is_currency(unit: str) -> bool:
    return re.search(_SYMBOL, unit) is not None


def normalize_unit(unit: str) -> str:
    """Return one spelling for m2 and m², and for year and years."""
    return re.sub(r"^([^\W\d_]{3,})s$", r"\1", unicodedata.normalize("NFKC", unit).strip())


def parse_numbers(texts: Sequence[str]) -> ParsedNumbers:
    text_count = len(texts)
    parsed = ParsedNumbers(
        values={mark: np.full(text_count, np.nan) for mark in DECIMAL_MARKS},
        has_mark={mark: np.zeros(text_count, bool) for mark in DECIMAL_MARKS},
        unit_codes=np.zeros(text_count, np.int64),
        units=[""],
        has_attached_unit=np.zeros(text_count, bool),
    )
    unit_codes = {"": 0}
    for group in match_shapes(texts, _PATTERNS):
        fields = group.match.groupdict("")
        if "zero_currency" in fields:
            unit = fields["zero_currency"]
            for values in parsed.values.values():
                values[group.indices] = 0
        else:
            unit = fields["prefix"] + fields["inner"]
            scale_exponent = _SCALE_EXPONENTS.get(fields["suffix"].lower(), 0) if is_currency(unit) else 0
            if not scale_exponent:
                unit += fields["suffix"]
                parsed.has_attached_unit[group.indices] = re.search(r"1[^\W\d_]", group.match.string) is not None
            _parse_group(group, fields, -2 if fields["suffix"] == "%" else scale_exponent, parsed)
        parsed.unit_codes[group.indices] = unit_codes.setdefault(normalize_unit(unit), len(unit_codes))
    return parsed._replace(units=list(unit_codes))


def _parse_group(group: ShapeGroup, fields: dict[str, str], scale_exponent: int, parsed: ParsedNumbers) -> None:
    """Write the values of one shape's texts, times 10 ** `scale_exponent`, into `parsed`."""
    signs = re.sub("[\u2212\u2013]", "-", "".join(fields[key] for key in ("sign", "open", "late_sign", "close", "end")))
    if signs not in ("", "+", "-", "()"):
        return
    shape = re.sub("[^1.,]", "", fields["digits"])
    digits = group.get_digits("digits")
    exponents = group.read_integers("exponent")
    if fields["exponent_sign"] not in ("", "+"):
        exponents = -exponents
    exponents = exponents + scale_exponent
    for mark, other_mark in OTHER_MARK.items():
        parsed.has_mark[mark][group.indices] = mark in shape
        if not _GRAMMARS[mark].fullmatch(shape):
            continue
        magnitudes = _scale_digits(digits, exponents - len(shape.partition(mark)[2]))
        if other_mark in shape or shape != fields["digits"]:  # a number with thousands separators has no leading zero
            magnitudes[digits[:, 0] == 0] = np.nan
        parsed.values[mark][group.indices] = -magnitudes if signs in ("-", "()") else magnitudes


def _scale_digits(digits: Array, exponents: Integers) -> Floats:
    """Return each row's integer times 10 ** exponent, correctly rounded.

    Up to 15 digits and 10 ** 22 are exact in float64, so one multiplication or division rounds correctly.
    """
    if digits.shape[1] <= 15 and np.abs(exponents).max() <= 22:
        integers = join_digits(digits)
        powers = _POWERS_OF_TEN[np.abs(exponents)]
        return np.asarray(np.where(exponents < 0, integers / powers, integers * powers))
    mantissas = np.ascontiguousarray(digits + np.uint8(ord("0"))).view(f"S{digits.shape[1]}").ravel()
    return np.array([float(b"%se%d" % pair) for pair in zip(mantissas.tolist(), exponents.tolist(), strict=True)])
