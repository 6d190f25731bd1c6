"""The listings of service.py, and the model that holds them."""

import datetime
from contextlib import suppress
from pathlib import Path
from typing import Annotated

from pydantic import BaseModel, Field

from knn_native import KNeighborsRegressor, load, row_id

COMPARABLE_COUNT = 5
# 25 square metres count as much as 1 bedroom or 15 years. With constants in place of `scale="standard"`, nothing is
# refitted, so a price depends on the current listings and not on their history.
FEATURE_WEIGHTS = [1 / 25, 1, 1 / 15]

Name = Annotated[str, Field(min_length=1, max_length=200)]


class House(BaseModel):
    """Every number has bounds, which also exclude NaN and infinity."""

    area: float = Field(gt=0, le=1e6)
    bedrooms: int = Field(ge=0, le=1000)
    age: float = Field(ge=0, le=1e4)
    lat: float = Field(ge=-90, le=90)
    lon: float = Field(ge=-180, le=180)

    def to_features(self) -> list[float]:
        return [self.area, self.bedrooms, self.age]


class Listing(House):
    price: float = Field(ge=0.01, le=1e15)
    district: Name
    sold: datetime.date
    seller: Name | None = None


class Listings:
    """A deterministic state machine: after the same changes, copies give the same answers, saved and loaded or not."""

    def __init__(self, model: KNeighborsRegressor | None = None) -> None:
        self.model = model  # None if there are no listings, since a fitted model needs a row

    @classmethod
    def load_snapshot(cls, path: Path) -> "Listings":
        """An empty file means that there are no listings."""
        return cls(load(path, mmap_mode="r", expected=KNeighborsRegressor) if path.stat().st_size else None)

    def save_snapshot(self, path: Path) -> None:
        if self.model is None:
            path.write_bytes(b"")
        else:
            self.model.save(path, index=True)

    def get_listing(self, listing_id: str) -> Listing | None:
        if self.model is None:
            return None
        try:
            rows = self.model.get_rows([listing_id])
        except ValueError:  # an unknown id
            return None
        fields = dict(zip(("area", "bedrooms", "age"), rows.X[0].tolist(), strict=True))
        fields |= {name: column.item() for name, column in rows.attributes.items()}
        if not isinstance(fields["seller"], str):  # NaN, if no listing has had a seller
            fields["seller"] = None
        return Listing(price=rows.y.item(), **fields)

    def apply_change(self, listing_id: str, listing: Listing | None) -> None:
        """Add or replace a listing, or withdraw it if `listing` is None.

        Never merge changes into one call: the sequence of calls decides when the intervals are calibrated again.
        """
        if listing is not None:
            self._upsert_listing(listing_id, listing)
        elif self.get_listing(listing_id):  # two workers can log the same withdrawal
            self.model = self.model.remove(listing_id) if self.model.n_samples_fit_ > 1 else None
        if self.model is None:
            return
        self.model.n_neighbors = min(COMPARABLE_COUNT, self.model.n_samples_fit_)
        # A model calibrates at its first filtered interval, and keeps that calibration across writes. Request one
        # here, so that the calibrated rows do not depend on when each worker received its first valuation.
        with suppress(ValueError):  # too few listings
            self.model.predict_interval([[0, 0, 0]], where=row_id() != listing_id)

    def _upsert_listing(self, listing_id: str, listing: Listing) -> None:
        model = self.model
        if model is None:
            model = KNeighborsRegressor(feature_weights=FEATURE_WEIGHTS)
        attributes = {name: [getattr(listing, name)] for name in ("lat", "lon", "district", "sold", "seller")}
        self.model = model.partial_fit(
            [listing.to_features()], [listing.price], ids=[listing_id], attributes=attributes
        )
