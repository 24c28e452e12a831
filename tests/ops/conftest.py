"""The conformance suite: a module that uses `route` runs on the device's kernels, and portably."""

import pytest

from tests.helpers import INTERPRETING, without_kernels


@pytest.fixture(params=["kernels"] if INTERPRETING else ["kernels", "portable"])
def route(request, monkeypatch):
    if request.param == "portable":
        without_kernels(monkeypatch)
    return request.param
