import importlib
import json
import os
from collections import Counter
from pathlib import Path

import pytest

# The tests' matrices are small, and BLAS threads that busy-wait between calls compete with the kernels' threads.
# BLAS reads these variables when NumPy is first imported. OMP_NUM_THREADS is not set, as it also limits the kernels.
os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
os.environ.setdefault("MKL_NUM_THREADS", "1")
os.environ.setdefault("BLIS_NUM_THREADS", "1")
os.environ.setdefault("VECLIB_MAXIMUM_THREADS", "1")
os.environ.setdefault("POLARS_MAX_THREADS", "1")
# scikit-learn's OpenMP threads would otherwise busy-wait while another test process occupies the CPU.
os.environ.setdefault("OMP_WAIT_POLICY", "passive")

from knn_native import _native
from knn_native._native import threads as _threads
from knn_native._search.index import LocalIndex
from knn_native._tuning import filtered_intervals, intervals

# A default editable install builds only the first and the last, so the others run with the slow tests.
ISA_PARAMETERS = [
    pytest.param(name, marks=[pytest.mark.slow] if name in _native.AVAILABLE_ISAS[1:-1] else [])
    for name in _native.AVAILABLE_ISAS
]


@pytest.fixture(params=ISA_PARAMETERS)
def isa(request, monkeypatch):
    """Run the test on each instruction set that this CPU supports."""
    monkeypatch.setattr(_native, "kernels", importlib.import_module(f"knn_native._native.{request.param}"))
    return request.param


@pytest.fixture
def short_calibration(monkeypatch):
    """Calibrate intervals on few rows, for tests in which a save or a write would spend its time on that."""
    monkeypatch.setattr(filtered_intervals, "MAX_ROWS_PER_LEVEL", 30)
    monkeypatch.setattr(intervals, "MAX_CALIBRATION_ROWS", 200)


class RecordingSearcher:
    """Proxy for a kernel's `Searcher` that counts its calls by (method name, `thread_count` > 1)."""

    def __init__(self, searcher, call_counts):
        self._searcher = searcher
        self._call_counts = call_counts

    def __getattr__(self, method):
        def record_call(queries, k_or_radius, thread_count, *arguments, **options):
            self._call_counts[method, thread_count > 1] += 1
            return getattr(self._searcher, method)(queries, k_or_radius, thread_count, *arguments, **options)

        return record_call


@pytest.fixture
def eager_threads(monkeypatch):
    """Make every job multithreaded regardless of its size, and fail the test if no index search was multithreaded.

    The fixture's value counts the searches by (kernel method, is_threaded).
    """
    call_counts = Counter()
    initialize_index = LocalIndex.__init__

    def initialize_recording_index(index, *arguments, **options):
        initialize_index(index, *arguments, **options)
        index.searcher = RecordingSearcher(index.searcher, call_counts)

    monkeypatch.setattr(LocalIndex, "__init__", initialize_recording_index)
    monkeypatch.setattr(_threads, "WORK_PER_THREAD", 1e-9)
    monkeypatch.setattr(_threads, "count_usable_cpus", lambda: 8)
    monkeypatch.setattr(
        _threads, "_get_default_thread_count", lambda cpu_count: 2
    )  # even on one CPU, or with OMP_NUM_THREADS=1
    yield call_counts
    assert any(is_threaded for _, is_threaded in call_counts), f"no search was threaded: {dict(call_counts)}"


@pytest.fixture
def data():
    """The directory of external data sets and expected results, which the project does not distribute."""
    directory = os.environ.get("KNN_NATIVE_TEST_DATA")
    if not directory:
        pytest.skip("KNN_NATIVE_TEST_DATA is not set")
    return Path(directory)


@pytest.fixture
def answers(data):
    """A function that loads the expected results in answers/<name>.json."""
    return lambda name: json.loads((data / "answers" / f"{name}.json").read_text())


@pytest.fixture
def run(tmp_path, monkeypatch, capsys):
    """A function that runs the CLI in an empty directory, checks its exit status and returns the captured output."""
    from knn_native.cli import main

    monkeypatch.chdir(tmp_path)

    def run_cli(*arguments, status=0):
        exit_status = main(list(map(str, arguments)))
        output = capsys.readouterr()
        assert status is None or exit_status == status, output.err
        return output

    return run_cli
