"""examples/service.py: its endpoints and its store in this process, and then three uvicorn workers."""

import asyncio
import itertools
import json
import math
import os
import random
import signal
import socket
import sqlite3
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing, contextmanager, suppress
from functools import partial
from http.client import HTTPConnection, HTTPException
from pathlib import Path

import pytest

from knn_native import KNeighborsRegressor, reference

pytest.importorskip("fcntl")
pytest.importorskip("fastapi")

from examples import store as store_module
from examples.listings import FEATURE_WEIGHTS, Listing, Listings
from examples.service import app
from examples.store import Store

TIMEOUT_SECONDS = 120
HOUSE = {"area": 50, "bedrooms": 2, "age": 10, "lat": 51.5, "lon": 0}
LISTING = HOUSE | {"price": 100, "district": "north", "sold": "2024-01-01", "seller": None}
VALUATIONS = [
    HOUSE,
    HOUSE | {"area": 120, "districts": ["north", "east"]},
    HOUSE | {"area": 70, "exclude_seller": "ann", "before": "2024-07-01"},
    HOUSE | {"area": 90, "km": 4, "exclude_ids": ["h1", "h2"]},
]


def draw_listing(rng):
    area = rng.uniform(30, 150)
    return {
        "area": area,
        "bedrooms": rng.randrange(1, 5),
        "age": rng.uniform(0, 60),
        "lat": rng.uniform(51.45, 51.55),
        "lon": rng.uniform(-0.08, 0.08),
        "price": 3 * area + rng.uniform(0, 80),
        "district": rng.choice(["north", "south", "east"]),
        "sold": f"2024-{rng.randrange(1, 13):02}-15",
        "seller": rng.choice(["ann", "bob", None]),
    }


def call_app(store, method, path, body=None):
    """Send one request to the ASGI application, as the worker that has `store`. Return the status and the body."""
    messages = []

    async def receive():
        return {"type": "http.request", "body": json.dumps(body).encode()}

    async def send(message):
        messages.append(message)

    app.state.store = store
    headers = [(b"content-type", b"application/json")]
    scope = {"type": "http", "method": method, "path": path, "query_string": b"", "headers": headers}
    asyncio.run(app(scope, receive, send))
    return messages[0]["status"], json.loads(messages[1]["body"] or "null")


def request_valuations(request):
    return [request("POST", "/valuation", valuation) for valuation in VALUATIONS]


def append_listings(store, indices):
    for index in indices:
        store.append_change(f"h{index}", Listing(**LISTING | {"area": 50 + index, "price": 100 + index}))


def import_listings(directory, listings):
    rows = [Listing(**listing) for listing in listings.values()]
    model = KNeighborsRegressor(feature_weights=FEATURE_WEIGHTS).fit(
        [row.to_features() for row in rows],
        [row.price for row in rows],
        ids=list(listings),
        attributes={
            name: [getattr(row, name) for row in rows] for name in ("lat", "lon", "district", "sold", "seller")
        },
    )
    (directory / "snapshots").mkdir()
    model.save(directory / "snapshots" / "0.knn", index=True)


def get_ids(store):
    with store.read_replica() as replica:
        return replica.listings.model.ids_.tolist()


@pytest.fixture
def open_store(tmp_path):
    """Each store that it opens stands for one worker."""
    with ExitStack() as stack:
        yield lambda snapshot_interval=2: stack.enter_context(closing(Store(tmp_path, snapshot_interval)))


@pytest.fixture
def send_request(open_store):
    return partial(call_app, open_store())


def test_get_returns_latest_put_of_another_worker(send_request, open_store):
    other_store = open_store()
    for listing in LISTING, draw_listing(random.Random(0)) | {"seller": "ann"}, LISTING:
        assert call_app(other_store, "PUT", "/listings/a", listing) == (204, None)
        assert send_request("GET", "/listings/a") == (200, listing)


@pytest.mark.parametrize("method", ["GET", "DELETE"])
def test_withdrawn_id_is_not_found(send_request, method):
    send_request("PUT", "/listings/a", LISTING)
    send_request("PUT", "/listings/b", LISTING)
    assert send_request("DELETE", "/listings/a") == (204, None)
    assert send_request(method, "/listings/a") == (404, {"detail": "no listing has the id 'a'"})


@pytest.mark.parametrize(
    ("conditions", "expected_ids"),
    [
        ({}, "abc"),
        ({"districts": ["north", "east", "west"]}, "ac"),
        ({"exclude_seller": "ann"}, "ac"),
        ({"exclude_ids": ["a", "unknown"]}, "bc"),
        ({"km": 2}, "ab"),
        ({"before": "2024-02-01"}, "a"),
        ({"km": 2, "districts": ["south", "east"]}, "b"),
    ],
)
def test_valuation_uses_listings_that_pass_filter(send_request, conditions, expected_ids):
    listings = {
        "a": LISTING,
        "b": LISTING | {"price": 200, "district": "south", "seller": "ann", "lat": 51.51, "sold": "2024-02-01"},
        "c": LISTING | {"price": 600, "district": "east", "seller": "bob", "lat": 51.52, "sold": "2024-03-01"},
    }
    for listing_id, listing in listings.items():
        send_request("PUT", f"/listings/{listing_id}", listing)
    comparables = [{"id": listing_id, "price": listings[listing_id]["price"]} for listing_id in expected_ids]
    price = sum(comparable["price"] for comparable in comparables) / len(comparables)
    expected = {"price": price, "interval": None, "comparables": comparables}
    assert send_request("POST", "/valuation", HOUSE | conditions) == (200, expected)


def test_valuation_without_comparables_is_not_found(send_request):
    assert send_request("POST", "/valuation", HOUSE)[0] == 404
    send_request("PUT", "/listings/a", LISTING)
    assert send_request("POST", "/valuation", HOUSE | {"districts": ["west"]})[0] == 404


@pytest.mark.parametrize(
    "fields",
    [{"area": math.nan}, {"age": 1e200}, {"price": math.inf}, {"lat": 91}, {"sold": "May"}, {"seller": "\ud800"}],
    ids=ascii,
)
def test_invalid_listing_is_not_logged(send_request, fields):
    status, body = send_request("PUT", "/listings/a", LISTING | fields)
    assert (status, body["detail"][0]["loc"]) == (422, ["body", *fields])
    assert send_request("GET", "/status")[1]["version"] == 0


def test_listing_that_only_model_refuses_is_not_logged(open_store):
    store = open_store()
    with pytest.raises(ValueError, match="NaN"):
        store.append_change("a", Listing(**LISTING).model_copy(update={"area": math.nan}))
    assert call_app(store, "GET", "/status")[1]["version"] == 0


def test_snapshot_after_last_withdrawal_accepts_new_listings(open_store):
    store = open_store()
    append_listings(store, [0])
    store.append_change("h0", None)
    store.refresh_snapshot()
    restarted_store = open_store()
    assert call_app(restarted_store, "GET", "/status")[1]["snapshot_version"] == 2
    assert call_app(restarted_store, "POST", "/valuation", HOUSE)[0] == 404
    append_listings(restarted_store, [1])
    assert get_ids(store) == get_ids(restarted_store) == ["h1"]


def test_repeated_withdrawal_is_ignored(open_store):
    store = open_store()
    append_listings(store, range(2))
    store.append_change("h0", None)
    store.append_change("h0", None)
    assert get_ids(store) == ["h1"]


def test_snapshot_deletes_old_changes_and_files(open_store, tmp_path):
    store = open_store()
    for index in range(7):
        append_listings(store, [index])
        store.refresh_snapshot()
    with closing(sqlite3.connect(tmp_path / "log.sqlite")) as database:
        assert database.execute("SELECT version FROM changes").fetchall() == [(5,), (6,), (7,)]
    assert os.listdir(tmp_path / "snapshots") == ["6.knn"]


def test_worker_behind_start_of_log_loads_snapshot(open_store):
    store = open_store()
    idle_store = open_store()
    for index in range(5):
        append_listings(store, [index])
        store.refresh_snapshot()
    assert get_ids(idle_store) == [f"h{index}" for index in range(5)]


def test_load_retries_if_snapshot_is_replaced(open_store, monkeypatch):
    store = open_store()
    append_listings(store, range(2))
    store.refresh_snapshot()
    append_listings(store, range(2, 4))

    def load_after_next_snapshot(path):
        monkeypatch.undo()
        store.refresh_snapshot()
        return Listings.load_snapshot(path)

    monkeypatch.setattr(Listings, "load_snapshot", load_after_next_snapshot)
    assert get_ids(open_store()) == ["h0", "h1", "h2", "h3"]


@pytest.mark.parametrize(("method", "call_count"), [("load_snapshot", 2), ("save_snapshot", 1)])
def test_requests_are_served_during_snapshot(open_store, monkeypatch, method, call_count):
    store = open_store()
    append_listings(store, range(2))
    original = getattr(Listings, method)
    responses = []

    def serve_then_continue(*arguments):
        executor.submit(call_app, store, "PUT", "/listings/a", LISTING).result(TIMEOUT_SECONDS)
        responses.append(executor.submit(call_app, store, "GET", "/listings/a").result(TIMEOUT_SECONDS))
        return original(*arguments)

    monkeypatch.setattr(Listings, method, serve_then_continue)
    with ThreadPoolExecutor(1) as executor:
        store.refresh_snapshot()
    assert responses == [(200, LISTING)] * call_count
    assert get_ids(store) == ["h0", "h1", "a"]


def test_unpublished_snapshot_is_ignored_and_then_deleted(open_store, tmp_path, monkeypatch):
    def truncate_and_raise(path):
        path.write_bytes(b"truncated")
        raise OSError("simulated crash")

    store = open_store()
    append_listings(store, range(2))
    store.refresh_snapshot()
    append_listings(store, range(2, 4))
    with monkeypatch.context() as patch, pytest.raises(OSError, match="simulated crash"):
        patch.setattr(store_module, "sync_path", truncate_and_raise)
        store.refresh_snapshot()
    restarted_store = open_store()
    assert get_ids(restarted_store) == ["h0", "h1", "h2", "h3"]
    append_listings(restarted_store, [4])
    restarted_store.refresh_snapshot()
    assert os.listdir(tmp_path / "snapshots") == ["5.knn"]


@pytest.mark.slow
def test_answers_do_not_depend_on_snapshots_or_query_times(open_store):
    """Above 128 listings a calibration outlives a replacement, so the intervals depend on the sequence of writes."""
    rng = random.Random(0)
    store = open_store(snapshot_interval=7)
    for index in range(150):
        store.append_change(f"h{index}", Listing(**draw_listing(rng)))
    unsaved_store = open_store()
    for step in range(18):
        listing = Listing(**draw_listing(rng)) if rng.random() < 0.7 else None
        store.append_change(f"h{rng.randrange(200)}", listing)
        store.refresh_snapshot()
        expected = request_valuations(partial(call_app, store))
        assert all(body["interval"][0] < body["price"] < body["interval"][1] for _, body in expected)
        if step % 3 == 2:
            assert request_valuations(partial(call_app, unsaved_store)) == expected


def send_http_request(connection, method, path, body=None):
    connection.request(method, path, json.dumps(body).encode(), {"Content-Type": "application/json"})
    with connection.getresponse() as response:
        return response.status, json.loads(response.read() or "null")


def wait_until(condition):
    deadline = time.monotonic() + TIMEOUT_SECONDS
    while not condition():
        assert time.monotonic() < deadline, f"{condition.__name__} is still false after {TIMEOUT_SECONDS} s"
        time.sleep(0.01)


@contextmanager
def run_workers(directory):
    """Yield a request function for each of three workers, by process id. On exit, kill them with SIGKILL."""
    clients = {}

    def connect_all_workers():
        assert server.poll() is None
        # A persistent connection stays with the worker that accepted it. Concurrent ones spread over the workers.
        connections = [HTTPConnection(*listener.getsockname(), timeout=TIMEOUT_SECONDS) for _ in range(6)]
        for connection in connections:
            connection.connect()
        for connection in connections:
            pid = send_http_request(connection, "GET", "/status")[1]["pid"]
            if pid in clients:
                connection.close()
            else:
                clients[pid] = partial(send_http_request, stack.enter_context(closing(connection)))
        return len(clients) == 3

    with socket.create_server(("127.0.0.1", 0)) as listener, ExitStack() as stack:
        listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)  # uvicorn does not set it with --fd
        command = [sys.executable, "-m", "uvicorn", "examples.service:app", "--workers", "3", "--no-access-log"]
        command += ["--fd", str(listener.fileno()), "--timeout-keep-alive", "600"]
        command += ["--timeout-worker-healthcheck", str(TIMEOUT_SECONDS)]
        server = subprocess.Popen(
            command,
            cwd=Path(__file__).parents[2],
            env=os.environ | {"DATA_DIRECTORY": str(directory), "SNAPSHOT_INTERVAL": "25"},
            pass_fds=[listener.fileno()],
            start_new_session=True,
        )
        try:
            wait_until(connect_all_workers)
            yield clients
        finally:
            with suppress(ProcessLookupError):
                os.killpg(server.pid, signal.SIGKILL)
            server.wait()


class Writer:
    """Writes its own ids through one worker, until the connection fails."""

    def __init__(self, index, send_request):
        self.index = index
        self.send_request = send_request
        self.listings = {}  # the last acknowledged value for each id, or None if it is withdrawn
        self.pending = {}  # the write in progress, which may or may not survive
        self.write_count = 0
        self.snapshot_versions = set()

    def write_listings(self):
        rng = random.Random(self.index)
        with suppress(ConnectionError, HTTPException):
            for step in itertools.count():
                listing_id = f"h{3 * (rng.randrange(step) if step % 4 == 3 else step) + self.index}"
                listing = None if self.listings.get(listing_id) and rng.random() < 0.5 else draw_listing(rng)
                self.pending = {listing_id: listing}
                assert self.send_request("PUT" if listing else "DELETE", f"/listings/{listing_id}", listing)[0] == 204
                self.listings |= self.pending
                self.write_count += 1
                self.snapshot_versions.add(self.send_request("GET", "/status")[1]["snapshot_version"])


def passes_filter(listing_id, listing, valuation):
    lat, lon, center_lat, center_lon = (
        math.radians(row[key]) for row in (listing, valuation) for key in ("lat", "lon")
    )
    haversine = math.sin((lat - center_lat) / 2) ** 2
    haversine += math.cos(lat) * math.cos(center_lat) * math.sin((lon - center_lon) / 2) ** 2
    return (
        2 * 6371.0088 * math.asin(math.sqrt(haversine)) <= valuation.get("km", math.inf)
        and listing["district"] in valuation.get("districts", [listing["district"]])
        and listing["sold"] < valuation.get("before", "9999")
        and listing["seller"] != valuation.get("exclude_seller", "")
        and listing_id not in valuation.get("exclude_ids", [])
    )


def compute_valuation(listings, valuation):
    """Return the price and the comparables. The features are continuous, so the order of `listings` breaks no tie."""
    ids = [key for key, listing in listings.items() if listing and passes_filter(key, listing, valuation)]
    houses = [valuation, *(listings[key] for key in ids)]
    query, *X = ([house["area"] / 25, house["bedrooms"], house["age"] / 15] for house in houses)
    prices = [listings[key]["price"] for key in ids]
    comparables = [{"id": ids[index], "price": prices[index]} for index in reference.kneighbors(X, [query], 5)[1][0]]
    return reference.predict(X, prices, [query], 5)[0], comparables


@pytest.mark.slow
def test_workers_keep_acknowledged_writes_and_agree_after_sigkill(tmp_path):
    def is_ready_for_kill():
        if any(future.done() for future in futures):
            pytest.fail(f"a writer stopped early: {[future.exception() for future in futures if future.done()]}")
        return all(writer.write_count >= 20 and len(writer.snapshot_versions) >= 2 for writer in writers)

    rng = random.Random(3)
    imported = {f"imported{index}": draw_listing(rng) for index in range(1500)}
    import_listings(tmp_path, imported)
    with ThreadPoolExecutor(3) as executor, run_workers(tmp_path) as clients:
        writers = [Writer(index, client) for index, client in enumerate(clients.values())]
        futures = [executor.submit(writer.write_listings) for writer in writers]
        try:
            wait_until(is_ready_for_kill)
        finally:
            os.killpg(os.getpgid(next(iter(clients))), signal.SIGKILL)
            errors = [future.exception(TIMEOUT_SECONDS) for future in futures]
    assert errors == [None] * 3

    acknowledged = {key: listing for writer in writers for key, listing in writer.listings.items()}
    pending = {key: listing for writer in writers for key, listing in writer.pending.items()}
    with run_workers(tmp_path) as clients:
        states = []
        for client in clients.values():
            responses = {key: client("GET", f"/listings/{key}") for key in acknowledged | pending}
            states.append({key: None if status == 404 else body for key, (status, body) in responses.items()})
        listings = states[0]
        assert states == [listings] * 3
        for key, listing in listings.items():
            assert listing in (acknowledged.get(key), (acknowledged | pending)[key])

        for index, writing_client in enumerate(clients.values()):
            answers = [request_valuations(client) for client in clients.values()]
            assert answers == [answers[0]] * 3
            for valuation, (_, body) in zip(VALUATIONS, answers[0], strict=True):
                assert (body["price"], body["comparables"]) == compute_valuation(imported | listings, valuation)
                assert body["interval"][0] < body["price"] < body["interval"][1]
            listings[f"new{index}"] = LISTING | {"area": 50 + index}  # the next answers must include it
            assert writing_client("PUT", f"/listings/new{index}", listings[f"new{index}"])[0] == 204
