"""The cost tables against the timings that `python -m bench calibrate` recorded. Nothing is timed here."""

import functools
import statistics
from pathlib import Path

import pytest

from bench import calibrate
from knn_native._search.costs import COST_TABLES, CostTable

MEASUREMENTS = {
    path.stem: calibrate.read_measurements(path.read_text())
    for path in (Path(calibrate.__file__).parent / "measurements").glob("*.json")
}
# Unmeasured CPU family -> (most similar measured family, maximum speedup of its vectorized kernels).
ESTIMATED_FAMILIES = {"dotprod": ("baseline", 1), "avxvnni": ("avx2", 1), "avx512vnni": ("avx2", 2)}
VECTORIZED_COSTS = {
    "tree_term",
    "screened_term",
    "scanned_term",
    "float32_term",
    "int8_term",
    "int8_strip",
    "refined_term",
}


@functools.cache
def get_fitted_table(family):
    return calibrate.fit_cost_table(MEASUREMENTS[family])


def test_every_family_is_measured_or_estimated():
    assert {*MEASUREMENTS, *ESTIMATED_FAMILIES} == set(COST_TABLES)


@pytest.mark.parametrize("family", MEASUREMENTS)
@pytest.mark.parametrize("name", CostTable._fields)
def test_cost_matches_fit_to_measurements(family, name):
    fitted_cost = getattr(get_fitted_table(family), name)
    assert fitted_cost / 1.5 < getattr(COST_TABLES[family], name) < fitted_cost * 1.5


@pytest.mark.parametrize("family", MEASUREMENTS)
def test_lowest_cost_engine_has_low_regret(family):
    regrets = list(calibrate.compute_regrets(COST_TABLES[family], MEASUREMENTS[family]))
    assert statistics.geometric_mean(regrets) < 1.06
    assert max(regrets) < 1.6


@pytest.mark.parametrize("family", sorted(ESTIMATED_FAMILIES.keys() - MEASUREMENTS.keys()))
@pytest.mark.parametrize("name", CostTable._fields)
def test_estimated_cost_scales_from_similar_family(family, name):
    similar_family, speedup = ESTIMATED_FAMILIES[family]
    measured_table = COST_TABLES[similar_family]
    # An instruction multiplies three or four int8 pairs in the time of one float32 pair.
    expected = measured_table.float32_term / 3.5 if name == "int8_term" else getattr(measured_table, name)
    expected /= speedup if name in VECTORIZED_COSTS else 1
    assert expected / 1.5 < getattr(COST_TABLES[family], name) < expected * 1.5
