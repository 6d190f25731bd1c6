"""Fork safety, threading, cgroup quotas, SIGINT handling and memory use. Most tests run in a subprocess."""

import os
import platform
import subprocess
import sys
import threading
from pathlib import Path

import numpy as np
import pytest

from knn_native import KNeighborsRegressor, build_info
from knn_native._native import threads as _threads

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
needs_threads = pytest.mark.skipif(build_info()["threads"] < 2, reason="needs two CPUs")
MAPS_PATH = Path("/proc/self/maps")
needs_openmp = pytest.mark.skipif(not build_info()["openmp"], reason="this build does not use OpenMP")
needs_libgomp = pytest.mark.skipif(
    MAPS_PATH.exists() and "/libomp" in MAPS_PATH.read_text(),
    reason="LLVM's OpenMP manages threads differently from libgomp",
)
IS_SANITIZED = "asan" in os.environ.get("LD_PRELOAD", "")
needs_system_allocator = pytest.mark.skipif(
    IS_SANITIZED, reason="the sanitizer's allocator retains freed memory and is not fork-safe"
)

PRELUDE = """
import ctypes, os, resource, signal, sys, threading, time
import numpy as np
from knn_native import KNeighborsRegressor, NearestNeighbors, build_info
rng = np.random.default_rng(0)
X = rng.normal(size=(20_000, 3))
def count_os_threads(): return len(os.listdir("/proc/self/task"))
def read_statm_bytes(field_index):
    return int(open("/proc/self/statm").read().split()[field_index]) * resource.getpagesize()
"""


def run_script(code, **environment):
    """Run PRELUDE and `code` in a subprocess, and return its stdout, or its stderr if stdout is empty."""
    # conftest.py sets OMP_WAIT_POLICY, but these tests check the default policy.
    inherited_environment = {name: value for name, value in os.environ.items() if name != "OMP_WAIT_POLICY"}
    environment = inherited_environment | {"OPENBLAS_NUM_THREADS": "1"} | environment
    process = subprocess.run(
        [sys.executable, "-c", PRELUDE + code], env=environment, capture_output=True, text=True, timeout=120
    )
    assert process.returncode == 0, process.stderr
    return process.stdout.strip() or process.stderr


def run_threads(threads):
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()


@needs_threads
@pytest.mark.parametrize("fork", ["os.fork", "ctypes.PyDLL(None).fork"])
def test_forked_child_predicts_on_multiple_threads(fork):
    code = f"""
model = KNeighborsRegressor().fit(X, X[:, 0])
expected = model.predict(X)
for _ in range(2):
    if (child_pid := {fork}()) == 0:
        signal.alarm(30)
        os._exit(0 if (model.predict(X) == expected).all() and count_os_threads() > 1 else 1)
    print(os.waitpid(child_pid, 0)[1], (model.predict(X) == expected).all())
"""
    assert run_script(code).split() == ["0", "True"] * 2


@needs_threads
@needs_openmp
@needs_libgomp
def test_forked_child_does_not_deadlock_after_external_openmp_use():
    code = """
gomp = ctypes.CDLL(next(line.split()[-1] for line in open("/proc/self/maps") if "libgomp" in line))
gomp.GOMP_parallel(ctypes.CDLL(None).getpid, None, 2, 0)
if (child_pid := os.fork()) == 0:
    signal.alarm(30)
    NearestNeighbors().fit(X).kneighbors(X)
    os._exit(0)
print(os.waitpid(child_pid, 0)[1])
"""
    assert run_script(code) == "0"


@needs_system_allocator
def test_fork_is_safe_during_concurrent_search_and_append():
    code = """
model = KNeighborsRegressor().fit(X, X[:, 0])
stop_event = threading.Event()
def append_and_predict():
    while not stop_event.is_set():
        model.partial_fit(X[:3000] + 99, X[:3000, 0]).predict(X)
expected = model.predict(X)
threading.Thread(target=append_and_predict).start()
for _ in range(8):
    if (child_pid := os.fork()) == 0:
        signal.alarm(30)
        os._exit(int((model.partial_fit([[99] * 3], [0]).predict(X) != expected).any()))
    print(os.waitpid(child_pid, 0)[1])
stop_event.set()
"""
    assert run_script(code).split() == ["0"] * 8


@needs_libgomp
def test_64_threads_read_consistent_states_and_share_one_thread_pool():
    rng = np.random.default_rng(0)
    X = rng.normal(size=(8000, 3))
    queries = rng.normal(size=(600, 3))
    row_counts = range(2000, 8001, 500)
    valid_predictions = {
        KNeighborsRegressor().fit(X[:row_count], X[:row_count, 0]).predict(queries).tobytes()
        for row_count in row_counts
    }
    model = KNeighborsRegressor().fit(X[:2000], X[:2000, 0])
    predictions = []
    thread_counts = []
    initial_thread_count = len(os.listdir("/proc/self/task"))
    start_barrier = threading.Barrier(64)
    end_barrier = threading.Barrier(64)

    def run_client(is_writer):
        start_barrier.wait()
        for row_count in row_counts[1:]:
            if is_writer:
                model.partial_fit(X[row_count - 500 : row_count], X[row_count - 500 : row_count, 0])
            predictions.append(model.predict(queries).tobytes())
        thread_counts.append(len(os.listdir("/proc/self/task")))
        end_barrier.wait()

    run_threads([threading.Thread(target=run_client, args=(thread_index == 0,)) for thread_index in range(64)])
    assert len(predictions) == 64 * 12
    assert set(predictions) <= valid_predictions
    assert max(thread_counts) <= initial_thread_count + 64 + 2 * build_info()["threads"]


def test_concurrent_appends_lose_no_rows():
    model = KNeighborsRegressor(1).fit([[-1]], [-1])
    values = np.arange(80_000.0).reshape(4, 20, 1000)

    def append_batches(batches):
        for y in batches:
            model.partial_fit(y[:, None], y)

    run_threads([threading.Thread(target=append_batches, args=(batches,)) for batches in values])
    assert (model.predict(values.reshape(-1, 1)) == values.ravel()).all()


@pytest.mark.parametrize("query_count", [1, 50])
def test_search_releases_gil(query_count):
    code = f"""
model = NearestNeighbors(20_000, n_jobs=1).fit(X)
searcher = model._get_model().training_set.index.searcher
ticks = []
def record_ticks():
    while True:
        time.sleep(1e-4)
        ticks.append(0)
threading.Thread(target=record_ticks, daemon=True).start()
sys.setswitchinterval(100)  # the daemon thread now runs only if the search releases the GIL
ticks.clear()
for _ in range(200 // {query_count}):
    searcher.find_nearest(X[:{query_count}], 20_000, 1, with_rdist=False)
print(len(ticks) > 0)
"""
    assert run_script(code) == "True"


@pytest.mark.parametrize(
    ("membership", "files", "cpu_limit"),
    [
        ("0::/", {"cpu.max": "100000 100000"}, 1),
        ("0::/a/b", {"a/cpu.max": "150000 100000", "a/b/cpu.max": "max 100000"}, 1.5),
        ("0::/", {"cpu.max": "max 100000"}, np.inf),
        (
            "3:cpuset:/\n2:cpu,cpuacct:/docker/x",
            {"cpu/cpu.cfs_quota_us": "50000", "cpu/cpu.cfs_period_us": "100000"},
            0.5,
        ),
        ("0::/a/unseen", {"a/cpu.max": "100000 100000"}, 1),
        ("0::/my job", {"my job/cpu.max": "100000 100000"}, 1),
        ("0::/docker/x/job", {"cpu.max": "max 100000", "job/cpu.max": "100000 100000"}, 1),
        ("0::/../elsewhere", {"cpu.max": "100000 100000"}, np.inf),
        ("2:cpu,cpuacct:/", {"cpu,cpuacct/cpu.cfs_quota_us": "10", "cpu,cpuacct/cpu.cfs_period_us": "20"}, 0.5),
        ("2:cpu:/", {"cpu/cpu.cfs_quota_us": "-1", "cpu/cpu.cfs_period_us": "100000"}, np.inf),
    ],
)
def test_cgroup_quota_limits_thread_count(tmp_path, monkeypatch, membership, files, cpu_limit):
    for name, text in (files | {"self": membership}).items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text + "\n")
    assert _threads.read_cgroup_cpu_limit(str(tmp_path / "self"), str(tmp_path)) == cpu_limit
    unlimited_thread_count = build_info()["threads"]
    monkeypatch.setattr(_threads, "read_cgroup_cpu_limit", lambda: cpu_limit)
    monkeypatch.setattr(_threads, "_quota", (-np.inf, np.inf))
    assert min(unlimited_thread_count, np.ceil(cpu_limit)) <= build_info()["threads"] <= np.ceil(cpu_limit)


@needs_threads
@pytest.mark.parametrize(
    ("setup", "environment", "is_multithreaded"),
    [
        ("", {}, True),
        ("", {"OMP_PROC_BIND": "true"}, True),
        ("", {"OMP_NUM_THREADS": "1"}, False),
        ("os.sched_setaffinity(0, [min(os.sched_getaffinity(0))])", {}, False),
        pytest.param("import threadpoolctl; threadpoolctl.threadpool_limits(1)", {}, False, marks=needs_openmp),
    ],
)
@pytest.mark.slow
def test_default_thread_count_respects_affinity_and_environment(setup, environment, is_multithreaded):
    code = f"{setup}\nKNeighborsRegressor().fit(X, X[:, 0]).predict(X)\nprint(count_os_threads() > 1)"
    assert run_script(code, **environment) == str(is_multithreaded)


@needs_threads
@needs_libgomp
def test_idle_threads_sleep_and_exit_without_global_openmp_settings():
    code = """
initial_thread_count = count_os_threads()
model = KNeighborsRegressor().fit(X, X[:, 0])
idle_cpu_time = 1.0
for _ in range(3):  # another process can inflate one sample
    model.predict(X)
    start = time.process_time()
    time.sleep(0.1)
    idle_cpu_time = min(idle_cpu_time, time.process_time() - start)
deadline = time.monotonic() + 20
while count_os_threads() > initial_thread_count and time.monotonic() < deadline:
    time.sleep(0.05)
assert idle_cpu_time < 0.002 and count_os_threads() == initial_thread_count, (idle_cpu_time, count_os_threads())
model.predict(X)
assert count_os_threads() > initial_thread_count
"""
    assert ("GOMP_SPINCOUNT = '300000'" in run_script(code, OMP_DISPLAY_ENV="verbose")) == build_info()["openmp"]


@needs_threads
@needs_openmp
@needs_libgomp
def test_import_succeeds_in_child_forked_after_external_openmp_use():
    libgomp_path = run_script('print(next(line.split()[-1] for line in open("/proc/self/maps") if "libgomp" in line))')
    code = f"""
import ctypes, os, signal
ctypes.CDLL({libgomp_path!r}).GOMP_parallel(ctypes.CDLL(None).getpid, None, 2, 0)
if (child_pid := os.fork()) == 0:
    signal.alarm(20)
    import numpy, knn_native
    X = numpy.random.default_rng(0).normal(size=(20_000, 3))
    knn_native.NearestNeighbors().fit(X).kneighbors(X)
    os._exit(0)
print(os.waitpid(child_pid, 0)[1])
"""
    assert subprocess.check_output([sys.executable, "-c", code], text=True, timeout=120).strip() == "0"


@needs_threads
@pytest.mark.slow
def test_interrupt_is_handled_while_caller_waits_for_pool_thread():
    code = f"""
# Every tied row needs a slow exact rdist. The calling thread takes the first query, which has few tied rows.
rows = rng.permuted(np.tile(rng.random(400, np.float32), (150_000, 1)), axis=1)
rows[:2000] += 50
model = NearestNeighbors(algorithm="kd_tree", p=3.3).fit(rows)
queries = np.array([[50] * 400, [0] * 400])
signal.signal(signal.SIGALRM, signal.default_int_handler)
signal.setitimer(signal.ITIMER_REAL, 0.2)
start = time.process_time()
try:
    model.kneighbors(queries)
except KeyboardInterrupt:
    print(time.process_time() - start < 0.25 + {5 if IS_SANITIZED else 0.3})
"""
    assert run_script(code) == "True"


def test_interrupt_handling_ignores_patched_main_thread_ident():
    """gevent overwrites `threading.main_thread().ident`."""
    code = f"""
import signal, threading, time
threading.main_thread()._ident = 1
import numpy as np, knn_native
threading.main_thread()._ident = threading.get_ident()  # otherwise Python waits for this thread at exit
wide_rows = np.random.default_rng(0).random((60_000, 40), np.float32)
model = knn_native.NearestNeighbors(algorithm="kd_tree", n_jobs=1).fit(wide_rows)
signal.signal(signal.SIGALRM, signal.default_int_handler)
signal.setitimer(signal.ITIMER_REAL, 0.05)
start = time.thread_time()
try:
    model.kneighbors(wide_rows[:3000])
except KeyboardInterrupt:
    print(time.thread_time() - start < 0.05 + {5 if IS_SANITIZED else 0.3})
"""
    assert subprocess.check_output([sys.executable, "-c", code], text=True, timeout=120).strip() == "True"


@needs_threads
def test_unpickling_respects_n_jobs():
    code = """
import pickle
pickle.loads(pickle.dumps(KNeighborsRegressor(n_jobs=1).fit(X, X[:, 0])))
print(count_os_threads())
"""
    assert run_script(code) == "1"


def test_partial_fit_does_not_overwrite_concurrent_fit():
    class BlockingArray:
        def __array__(self, dtype=None, copy=None):
            conversion_started.set()
            fit_thread.join(0.2)
            return np.ones((1, 1))

    def fit_during_conversion():
        conversion_started.wait()
        model.fit([[5], [6], [7]], [9, 9, 9])

    model = KNeighborsRegressor(1).fit([[0]], [0])
    conversion_started = threading.Event()
    fit_thread = threading.Thread(target=fit_during_conversion)
    fit_thread.start()
    model.partial_fit(BlockingArray(), [1])
    fit_thread.join()
    assert (model.n_samples_fit_, model.predict_one([0])) == (3, 9)


@pytest.mark.skipif(platform.machine() != "x86_64", reason="sets x86's control register")
@pytest.mark.slow
def test_caller_float_mode_is_ignored_and_restored():
    mxcsr_modes = {"flush_to_zero": 0x8040, "round_down": 0x2000, "round_up": 0x4000, "round_to_zero": 0x6000}
    code = f"""
import pickle
from knn_native import KNeighborsClassifier
logits = rng.normal(size=(6000, 6)) * 60
softmax_rows = np.exp(logits - logits.max(axis=1, keepdims=True)).astype(np.float32)
y = X[:6000, 0].copy()
def serialize_results():
    regressor = KNeighborsRegressor("auto", weights="distance", scale="standard", feature_weights="auto")
    regressor.fit(X[:300], y[:300]).partial_fit(X[300:310], y[300:310])
    search_model = NearestNeighbors().fit(softmax_rows)
    classifier = KNeighborsClassifier(weights="distance").fit(softmax_rows, y > 0)
    results = [
        search_model.kneighbors(softmax_rows),
        search_model.radius_neighbors(softmax_rows[:50], 1e-41),
        classifier.predict_proba(softmax_rows),
        regressor.predict(X[:99]),
        regressor.predict_one([0.1, 0.2, 0.3]),
        regressor.predict_interval(X[:99]),
        regressor.loo_errors_,
        regressor.score(X[400:500], y[400:500]),
        regressor.explain(X[0]).weights,
        pickle.loads(pickle.dumps(regressor)).predict(X),
    ]
    return pickle.dumps(results)
libm = ctypes.CDLL("libm.so.6")
float_environment = (ctypes.c_uint32 * 8)()  # fenv_t, whose last word is MXCSR
expected = serialize_results()
libm.fegetenv(float_environment)
default_mxcsr = float_environment[7]
for name, mode_bits in {mxcsr_modes}.items():
    float_environment[7] = default_mxcsr | mode_bits
    libm.fesetenv(float_environment)
    is_identical = serialize_results() == expected
    libm.fegetenv(float_environment)
    print(name, is_identical, float_environment[7] & 0xE040 == mode_bits)
"""
    assert run_script(code).splitlines() == [f"{name} True True" for name in mxcsr_modes]


@pytest.mark.parametrize("n_jobs", [1, None])
@pytest.mark.parametrize(
    ("algorithm", "call"),
    [
        ("kd_tree", "model.kneighbors(wide_rows)"),
        ("brute", "model.kneighbors(wide_rows)"),
        ("brute", "model.radius_neighbors(wide_rows)"),
        ("kd_tree", "model.fit(tall_rows)"),
    ],
)
@pytest.mark.slow
def test_interrupt_aborts_long_call_and_leaves_model_usable(algorithm, call, n_jobs):
    code = f"""
wide_rows = rng.random((60_000, 40), np.float32)
tall_rows = rng.random((20_000_000 if "tall_rows" in {call!r} else 1, 1), np.float32)
model = NearestNeighbors(algorithm={algorithm!r}, n_jobs={n_jobs}).fit(wide_rows)
expected = model.kneighbors(wide_rows[:9])[1]
signal.signal(signal.SIGALRM, signal.default_int_handler)
signal.setitimer(signal.ITIMER_REAL, 0.05)
start = time.thread_time()  # CPU time, which does not depend on the system load
try:
    {call}
except KeyboardInterrupt:
    is_within_timeout = time.thread_time() - start < 0.05 + {5 if IS_SANITIZED else 0.3}
    print(is_within_timeout, (model.kneighbors(wide_rows[:9])[1] == expected).all())
"""
    assert run_script(code) == "True True"


@needs_system_allocator
@needs_libgomp
def test_out_of_memory_raises_without_crashing():
    code = """
rows = rng.normal(size=(200_000, 8))
models = [NearestNeighbors(algorithm=name, n_jobs=1).fit(rows) for name in ("kd_tree", "brute")]
expected = models[0].kneighbors(rows[:3])[1]
failure_count = 0
for headroom_mib in 0, 1, 4, 10, 20, 40:
    for model in models:
        model.n_jobs = None
        searches = lambda: model.kneighbors(rows[:2], 200_000), lambda: model.radius_neighbors(rows[:8], 9)
        for call in lambda: model.fit(rows), *searches:
            resource.setrlimit(resource.RLIMIT_AS, (read_statm_bytes(0) + (headroom_mib << 20), -1))
            try:
                call()
            except MemoryError:
                failure_count += 1
            resource.setrlimit(resource.RLIMIT_AS, (-1, -1))
print(failure_count > 5, all((model.kneighbors(rows[:3])[1] == expected).all() for model in models))
"""
    assert run_script(code, MALLOC_MMAP_THRESHOLD_="65536") == "True True"


@needs_system_allocator
@pytest.mark.slow
def test_repeated_calls_do_not_leak_memory():
    code = """
model = KNeighborsRegressor(scale="standard").fit(X, X[:, 0])
search_model = NearestNeighbors(algorithm="brute").fit(X[:99])
def measure_rss_after_calls(call_count):
    for call_index in range(call_count):
        model.predict_one([0.1, 0.2, 0.3])
        if call_index % 100 == 0:
            search_model.radius_neighbors(X[:2])
            model.predict(X[:70])
    return read_statm_bytes(1)
initial_rss = measure_rss_after_calls(10_000)
print(measure_rss_after_calls(250_000) - initial_rss < 1 << 18)
"""
    assert run_script(code) == "True"
