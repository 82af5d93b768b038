"""Each seeded run gives the integers, grids and figures that were stored for it."""

import json

import pytest

from .pinned import RUNS, STORED


def roughly(value):
    if isinstance(value, list):
        return list(map(roughly, value))
    return pytest.approx(value, rel=1e-3) if isinstance(value, float) else value


@pytest.mark.parametrize("name", RUNS)
def test_a_run_is_as_it_was(name):
    actual, stored = RUNS[name](), json.loads(STORED.read_text())[name]
    assert actual.keys() == stored.keys()
    for key, value in stored.items():
        assert actual[key] == roughly(value), key
