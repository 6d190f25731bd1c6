"""Random attributes and filter expressions, and an independent evaluation of them in SQL's three-valued logic."""

import datetime
import functools
import operator

import numpy as np

from knn_native import col, row_id, within_km

OPERATORS = [operator.eq, operator.ne, operator.lt, operator.le, operator.gt, operator.ge]
FIRST_DAY = datetime.date(2024, 1, 1)
# Truth values are 0 (false), 0.5 (unknown) and 1 (true), so that AND is the minimum, OR the maximum, and NOT 1 - x.
UNKNOWN = 0.5
_VALUE_FACTORIES = {
    "zone": lambda rng: ["north", "south", "east", "a rare zone"][min(3, rng.geometric(0.65) - 1)],
    "seller": lambda rng: "".join("abé\0😀"[index] for index in rng.integers(5, size=rng.integers(5))),
    "sold": lambda rng: FIRST_DAY + datetime.timedelta(int(rng.integers(100))),
    "rooms": lambda rng: int(rng.geometric(0.3)) - 3,
    "rate": lambda rng: round(float(rng.normal()), 1),
    "lat": lambda rng: min(rng.normal(70, 15), 90.0),
    "lon": lambda rng: float(rng.normal(180, 40) + 180) % 360 - 180,
}
ATTRIBUTE_NAMES = list(_VALUE_FACTORIES)


def draw_values(rng, name, count):
    """Return an object array in which values repeat, and about 5% are missing."""
    pool = np.array([_VALUE_FACTORIES[name](rng) for _ in range(min(count, 100))], object)
    return np.where(rng.random(count) < 0.05, None, pool[rng.integers(len(pool), size=count)])


def draw_attributes(rng, count):
    return {name: draw_values(rng, name, count) for name in ATTRIBUTE_NAMES}


def compute_distances_km(latitudes, longitudes, latitude, longitude):
    """Return great-circle distances from the angle between unit vectors, which is not the library's formula."""

    def to_vectors(latitudes, longitudes):
        phi, theta = np.radians(latitudes), np.radians(longitudes)
        return np.stack([np.cos(phi) * np.cos(theta), np.cos(phi) * np.sin(theta), np.sin(phi)], axis=-1)

    rows, center = to_vectors(latitudes, longitudes), to_vectors(latitude, longitude)
    return 6371.0088 * np.arctan2(np.linalg.norm(np.cross(rows, center), axis=-1), (rows * center).sum(axis=-1))


def _draw_distance(rng, table, query_count):
    count = rng.choice([1, query_count])
    centers = [draw_values(rng, name, count) for name in ("lat", "lon")]
    km = rng.choice([200.0, 1000.0, 4000.0], rng.choice([1, count]))
    positions = [table[name].astype(float) for name in ("lat", "lon")]
    distances = compute_distances_km(*positions, *(center.astype(float)[:, None] for center in centers))
    truth = np.where(np.isnan(distances), UNKNOWN, distances <= km[:, None])
    center = tuple(values[0] if count == 1 else values for values in centers)
    return within_km("lat", "lon", center=center, km=km if len(km) > 1 else km.item()), truth


def _draw_leaf(rng, table, query_count):
    name = rng.choice(["id", *ATTRIBUTE_NAMES[:-1]])
    if name == "lat":
        return _draw_distance(rng, table, query_count)
    column, values = row_id() if name == "id" else col(str(name)), table[name].tolist()

    def draw_operands(count):
        return rng.choice(table["id"], count).tolist() if name == "id" else draw_values(rng, name, count).tolist()

    kind = rng.choice(["is_null", "is_in", "comparison"], p=[0.1, 0.3, 0.6])
    if kind == "is_null":
        return column.is_null(), np.array([[value is None for value in values]], float)
    if kind == "is_in":
        members = draw_operands(rng.choice([0, 1, 2, 3, 12]))
        return column.is_in(members), np.array(
            [[UNKNOWN if value is None else value in members for value in values]], float
        )
    compare = OPERATORS[rng.integers(len(OPERATORS))]
    operands = draw_operands(rng.choice([1, query_count]))
    if name == "rooms" and rng.random() < 0.3:
        operands = [operand and operand + 0.5 for operand in operands]
    truth = [
        [UNKNOWN if value is None or operand is None else compare(value, operand) for value in values]
        for operand in operands
    ]
    return compare(column, operands if len(operands) > 1 else operands[0]), np.array(truth, float)


def _draw_tree(rng, table, query_count, depth):
    if depth == 0 or rng.random() < 0.25:
        expression, truth = _draw_leaf(rng, table, query_count)
    else:
        operands = [_draw_tree(rng, table, query_count, depth - 1) for _ in range(rng.integers(2, 4))]
        combine, combine_truth = [(operator.and_, np.minimum), (operator.or_, np.maximum)][rng.integers(2)]
        expression = functools.reduce(combine, [operand for operand, _ in operands])
        truth = functools.reduce(combine_truth, [truth for _, truth in operands])
    return (~expression, 1 - truth) if rng.random() < 0.3 else (expression, truth)


def draw_expression(rng, table, query_count):
    """Return an expression on `table`, which has "id" and the attributes, and its mask for each query and row."""
    expression, truth = _draw_tree(rng, table, query_count if rng.random() < 0.6 else 1, rng.integers(3))
    return expression, np.broadcast_to(truth == 1, (query_count, len(table["id"])))
