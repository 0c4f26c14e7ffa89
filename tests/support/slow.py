"""The `slow` mark, for a case that only repeats another in a further dtype."""

import pytest


def slow_except(values, *usual):
    """Parameters, of which only the `usual` ones run in the README's test command."""
    return [
        each if each in usual else pytest.param(each, marks=pytest.mark.slow) for each in values
    ]
