import pytest


@pytest.fixture(autouse=True)
def on_two_threads(two_threads):
    """One thread would hide a kernel that shares out its work wrongly."""
