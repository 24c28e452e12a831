"""Checks goldens where `expecttest` can't be installed. It can't rewrite them."""

from unittest import TestCase  # noqa: F401 (the base of PyTorch's own test case)

ACCEPT = False


def assert_expected_inline(actual, expected):
    assert actual == expected
