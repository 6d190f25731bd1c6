"""Text keys stay in the order of their strings under appends, and appends rarely renumber them."""

import numpy as np
import pytest

from knn_native._metadata.key_column import KeyColumn
from knn_native._metadata.text_dictionary import TextDictionary
from knn_native._metadata.values import read_values, to_array

STREAMS = {
    "ascending": [f"m{number:04}" for number in range(150)],
    "descending": [f"m{number:04}" for number in range(150, 0, -1)],
    "random": [f"{number}é\ud800\0" for number in np.random.default_rng(0).integers(10**6, size=150)],
    "converging": [f"m{'b' * (number // 2)}{'ac'[number % 2]}" for number in range(150)],
}


@pytest.mark.parametrize(
    ("stream", "max_rebuilds"), [("ascending", 0), ("descending", 0), ("random", 0), ("converging", 10)]
)
def test_appended_texts_keep_keys_in_code_point_order(stream, max_rebuilds, monkeypatch):
    rebuilds = []
    rebuild = TextDictionary.rebuild
    monkeypatch.setattr(TextDictionary, "rebuild", lambda *arguments: rebuilds.append(1) or rebuild(*arguments))
    texts = ["", "\U0001f600", "\uffff", *map(str, range(1000))]
    column = KeyColumn.from_column(read_values(texts, "a"), "a")
    column.keys.get_sorted()
    for text in STREAMS[stream]:
        texts += [text, texts[-1]]
        column = column.append(read_values(texts[-2:], "a"), "a")
    assert len(rebuilds) <= max_rebuilds
    for current in column, column.take(np.arange(len(texts))):
        assert to_array(current.to_column()).tolist() == texts
        assert current.keys.get_complete_sort()[1].tolist() == sorted(range(len(texts)), key=texts.__getitem__)
