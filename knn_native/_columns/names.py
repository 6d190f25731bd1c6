"""Matches a table's column names to those that a model was fitted on."""

import unicodedata
from collections.abc import Collection, Hashable, Iterable
from typing import TypeVar

K = TypeVar("K", bound=Hashable)


def normalize_name(name: object) -> str:
    """Return `name` with normalised case, whitespace and Unicode form."""
    return " ".join(unicodedata.normalize("NFKC", str(name)).split()).casefold()


def match_names(keys: Iterable[K], training_names: Collection[str]) -> dict[str, list[K]]:
    """Return the keys that match each training name: its exact matches, or else its other spellings.

    A key that equals a training name matches only that name, so `t` never replaces `T`. An ambiguous key matches none.
    """
    names = dict.fromkeys(training_names)
    matches: dict[str, list[K]] = {}
    inexact_keys = []
    for key in keys:
        if str(key) in names:
            matches.setdefault(str(key), []).append(key)
        else:
            inexact_keys.append(key)
    if not inexact_keys or len(matches) == len(names):
        return matches
    names_by_spelling: dict[str, list[str]] = {}
    for name in names:
        names_by_spelling.setdefault(normalize_name(name), []).append(name)
    exact_names = set(matches)
    for key in inexact_keys:
        candidates = names_by_spelling.get(normalize_name(key), [])
        if len(candidates) > 1:  # a key that differs only by padding is not ambiguous
            candidates = [name for name in candidates if name.strip() == str(key).strip()]
        if len(candidates) == 1 and candidates[0] not in exact_names:
            matches.setdefault(candidates[0], []).append(key)
    return matches
