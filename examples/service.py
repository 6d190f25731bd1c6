"""A service that values a house from comparable sales, which are added, corrected and withdrawn while it runs.

    pip install fastapi uvicorn
    DATA_DIRECTORY=data uvicorn examples.service:app --workers 3

A write is on disk before it is acknowledged, and the next request to any worker sees it. listings.py has the model, and
store.py shares it between the workers. SNAPSHOT_INTERVAL is the number of writes between snapshots.
"""

import datetime
import os
import threading
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, closing
from pathlib import Path
from typing import Any

from fastapi import FastAPI, HTTPException, Request
from fastapi.exceptions import RequestValidationError
from fastapi.responses import JSONResponse
from pydantic import Field

from examples.listings import House, Listing, Name
from examples.store import Store
from knn_native import Expression, col, row_id, within_km


class ValuationRequest(House):
    districts: list[Name] | None = None
    km: float | None = Field(None, ge=0, le=20_100)
    before: datetime.date | None = None
    exclude_seller: Name | None = None
    exclude_ids: list[Name] = Field(default_factory=list)

    def build_filter(self) -> Expression:
        where = ~row_id().is_in(self.exclude_ids)
        if self.districts is not None:
            where &= col("district").is_in(self.districts)
        if self.km is not None:
            where &= within_km("lat", "lon", center=(self.lat, self.lon), km=self.km)
        if self.before is not None:
            where &= col("sold") < self.before
        if self.exclude_seller is not None:  # as in SQL, `!=` alone would also drop the listings with no seller
            where &= (col("seller") != self.exclude_seller) | col("seller").is_null()
        return where


@asynccontextmanager
async def lifespan(app: FastAPI) -> AsyncIterator[None]:
    snapshot_interval = int(os.environ.get("SNAPSHOT_INTERVAL", 1000))
    with closing(Store(Path(os.environ["DATA_DIRECTORY"]), snapshot_interval)) as store:
        app.state.store = store
        stop = threading.Event()
        maintenance = threading.Thread(target=store.run_maintenance, args=[stop], daemon=True)
        maintenance.start()
        yield
        stop.set()
        maintenance.join()


# The endpoints can block, so none is async: FastAPI runs them on its threads.
app = FastAPI(lifespan=lifespan)


@app.exception_handler(RequestValidationError)
def handle_validation_error(_: Request, error: RequestValidationError) -> JSONResponse:
    """FastAPI's own handler echoes the input, and fails if that is NaN."""
    return JSONResponse({"detail": [{"loc": item["loc"], "msg": item["msg"]} for item in error.errors()]}, 422)


@app.put("/listings/{listing_id}", status_code=204)
def upsert_listing(listing_id: Name, listing: Listing) -> None:
    """Add a listing, or replace the one with this id."""
    app.state.store.append_change(listing_id, listing)


@app.get("/listings/{listing_id}")
def get_listing(listing_id: Name) -> Listing:
    with app.state.store.read_replica() as replica:
        listing = replica.listings.get_listing(listing_id)
    if listing is None:
        raise HTTPException(404, f"no listing has the id {listing_id!r}")
    return listing


@app.delete("/listings/{listing_id}", status_code=204)
def delete_listing(listing_id: Name) -> None:
    get_listing(listing_id)  # raises 404 for an unknown id
    app.state.store.append_change(listing_id, None)


@app.post("/valuation")
def estimate_price(house: ValuationRequest) -> dict[str, Any]:
    """Return the mean price of the nearest sales that pass the filter, and a 90% interval."""
    X = [house.to_features()]
    where = house.build_filter()
    with app.state.store.read_replica() as replica:
        model = replica.listings.model
        if model is None or model.kneighbors(X, 1, return_distance=False, where=where).item() == -1:
            raise HTTPException(404, "no listing passes the filter")
        explanation = model.explain(X[0], where=where)
        try:
            interval = [bound.item() for bound in model.predict_interval(X, coverage=0.9, where=where)]
        except ValueError:  # too few listings for that coverage
            interval = None
    comparables = zip(explanation.row_labels, explanation.targets.tolist(), strict=True)
    return {
        "price": explanation.prediction,
        "interval": interval,
        "comparables": [{"id": listing_id, "price": price} for listing_id, price in comparables],
    }


@app.get("/status")
def get_status() -> dict[str, int]:
    with app.state.store.read_replica() as replica:
        return {"pid": os.getpid(), "version": replica.version, "snapshot_version": replica.snapshot_version}
