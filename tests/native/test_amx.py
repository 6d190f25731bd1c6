"""The selection of the amx module, and the int8 scan at the shapes where the AMX tile changes its loops.

`tests/platforms/run amx` runs these on a software model of the tile instructions.
"""

import ctypes
import importlib.util
import mmap
import signal
import sys
from types import SimpleNamespace

import numpy as np
import pytest
from engines import build_index, count_events, find_nearest
from hard_data import CASES, assert_same, make_dataset, search_brute_force

from knn_native import _native
from knn_native._native import Event, cpu
from knn_native._search import saved_index
from knn_native._search.costs import IndexConfig

FEATURE_COUNTS = [31, 32, 33, 60, 61, 64, 65, 69, 127, 128, 129, 191, 192, 193, 257, 1025]
QUERY_COUNTS = [15, 16, 17, 31, 32, 33, 34, 47, 48, 49, 64, 65]
DEFAULT_ISAS = tuple(name for name in _native.AVAILABLE_ISAS if name != "amx")


@pytest.fixture
def select_isa(monkeypatch):
    """A function that repeats the import of `_native` with a mock amx module, and counts the permission requests."""

    def import_native(setting, is_permitted, is_built=True):
        requests = []
        amx_module = SimpleNamespace(__spec__=importlib.util.spec_from_loader("amx", None))
        monkeypatch.setitem(sys.modules, "knn_native._native.amx", amx_module if is_built else None)
        monkeypatch.setattr(cpu, "enable_amx", lambda: requests.append(setting) or is_permitted)
        monkeypatch.setenv("KNN_NATIVE_ISA", setting)
        module = importlib.util.module_from_spec(_native.__spec__)
        _native.__spec__.loader.exec_module(module)
        assert module.kernels is sys.modules[f"knn_native._native.{module.ISA}"]
        return module.ISA, module.AVAILABLE_ISAS, len(requests)

    return import_native


@pytest.fixture
def get_model_counter():
    """A function that reads a counter of the software model."""
    library = ctypes.CDLL(_native.kernels.__file__) if _native.ISA == "amx" else None
    if not hasattr(library, "amx_model_dot_count"):
        pytest.skip("the kernels do not use the software model of AMX")
    return lambda name: ctypes.c_long.in_dll(library, f"amx_model_{name}").value


@pytest.mark.parametrize("setting", ["", DEFAULT_ISAS[-1]])
def test_amx_is_not_selected_or_enabled_unless_requested(select_isa, setting):
    assert select_isa(setting, is_permitted=True) == (DEFAULT_ISAS[-1], DEFAULT_ISAS, 0)


def test_requested_amx_is_selected_if_permitted(select_isa):
    assert select_isa("amx", is_permitted=True) == ("amx", (*DEFAULT_ISAS, "amx"), 1)


def test_denied_amx_falls_back_to_fastest_isa(select_isa):
    assert select_isa("amx", is_permitted=False) == (DEFAULT_ISAS[-1], DEFAULT_ISAS, 1)


def test_missing_amx_module_falls_back_without_permission_request(select_isa):
    assert select_isa("amx", is_permitted=True, is_built=False) == (DEFAULT_ISAS[-1], DEFAULT_ISAS, 0)


@pytest.mark.parametrize("n_features", FEATURE_COUNTS)
def test_int8_scan_matches_oracle_at_register_boundaries(n_features):
    rows, queries = make_dataset("gaussian", 200, max(QUERY_COUNTS), n_features)
    rdist, indices = search_brute_force(rows, queries, 3)
    index = build_index(rows, "int8")
    for n_queries in QUERY_COUNTS:
        assert_same(find_nearest(index, queries[:n_queries], 3), (rdist[:n_queries], indices[:n_queries]))


@pytest.mark.skipif(_native.ISA != "amx", reason="KNN_NATIVE_ISA is not amx")
class TestAmxTile:
    @pytest.mark.parametrize("engine", ["int8", "projected"])
    @pytest.mark.parametrize("case", CASES)
    def test_results_match_oracle_on_edge_cases(self, eager_threads, case, engine):
        rows, queries = make_dataset(case, 700, 150, 131)
        index = build_index(rows, engine)
        expected = search_brute_force(rows, queries, 5)
        for thread_count in 1, 3:
            assert_same(find_nearest(index, queries, 5, thread_count), expected)

    @pytest.mark.parametrize("n_features", FEATURE_COUNTS)
    def test_candidates_equal_those_of_vector_tile(self, n_features):
        """A score that is too high would only add candidates, which no comparison of results can detect."""
        rows, queries = make_dataset("gaussian", 3000, 49, n_features)
        index = build_index(rows, "int8")
        expected = sum(count_events(index, query[None]) for query in queries)
        assert count_events(index, queries)[Event.CANDIDATE] == expected[Event.CANDIDATE]

    def test_sums_wrap_before_offset_is_cancelled(self):
        rng = np.random.default_rng(0)
        rows = rng.uniform(0.99, 1, (20, 100_000)) * np.resize([1, -1], (20, 1))
        assert_same(find_nearest(build_index(rows, "int8"), rows, 2), search_brute_force(rows, rows, 2))

    @pytest.mark.parametrize("n_features", [33, 65, 129, 1025])
    def test_scan_does_not_read_past_mapped_panels(self, n_features):
        rows, queries = make_dataset("gaussian", 128, 32, n_features)
        slot_rows, saved = saved_index.serialize_index(build_index(rows, "int8"))
        saved["blocks"]["lines"] = copy_before_guard_page(saved["blocks"]["lines"])
        index = saved_index.deserialize_index(saved, slot_rows, IndexConfig(), is_trusted=False)
        assert_same(find_nearest(index, queries, 3), search_brute_force(rows, queries, 3))

    def test_signal_handler_can_search_during_scan(self):
        rows, queries = make_dataset("gaussian", 20_000, 2000, 200)
        index = build_index(rows, "int8")
        narrow_rows = rows[:100, :40].copy()
        narrow_index = build_index(narrow_rows, "int8")
        expected = find_nearest(index, queries, 3)
        nested_results = []
        previous_handler = signal.signal(
            signal.SIGVTALRM, lambda *_: nested_results.append(find_nearest(narrow_index, narrow_rows, 1)[1])
        )
        signal.setitimer(signal.ITIMER_VIRTUAL, 0.02, 0.02)
        try:
            actual = find_nearest(index, np.tile(queries, (4, 1)), 3)
        finally:
            signal.setitimer(signal.ITIMER_VIRTUAL, 0)
            signal.signal(signal.SIGVTALRM, previous_handler)
        assert_same([array[-len(queries) :] for array in actual], expected)
        assert nested_results[0].ravel().tolist() == list(range(100))


def copy_before_guard_page(block):
    """Return a copy of `block` that is directly followed by an unreadable page."""
    size = -(-block.nbytes // mmap.PAGESIZE) * mmap.PAGESIZE
    pages = np.frombuffer(mmap.mmap(-1, size + mmap.PAGESIZE), np.uint8)
    assert ctypes.CDLL(None).mprotect(ctypes.c_void_p(pages.ctypes.data + size), ctypes.c_size_t(mmap.PAGESIZE), 0) == 0
    copy = pages[size - block.nbytes : size].view(block.dtype)
    copy[:] = block
    return copy


@pytest.mark.parametrize(
    ("engine", "n_features", "n_queries", "expected"),
    [("int8", 32, 16, True), ("int8", 31, 64, False), ("int8", 128, 15, False), ("float32", 128, 64, False)],
)
def test_only_wide_int8_batches_use_tile_instructions(get_model_counter, engine, n_features, n_queries, expected):
    rows, queries = make_dataset("gaussian", 200, n_queries, n_features)
    index = build_index(rows, engine)
    initial_count = get_model_counter("dot_count")
    find_nearest(index, queries, 3)
    assert (get_model_counter("dot_count") > initial_count) == expected


@pytest.mark.parametrize("extra_budget", [0, np.inf])
@pytest.mark.parametrize("thread_count", [1, 3])
def test_every_thread_releases_tiles(get_model_counter, thread_count, extra_budget):
    rows, queries = make_dataset("gaussian", 5000, 300, 128)
    searcher = build_index(rows, "int8").searcher
    initial_count = get_model_counter("dot_count")
    result = searcher.find_nearest(queries, 3, thread_count, extra_budget=extra_budget)
    assert (result is None) == (extra_budget == 0)
    assert get_model_counter("dot_count") > initial_count
    assert get_model_counter("configured_threads") == 0
