import os

import pytest


def require(present, reason):
    """Skips a test that lacks a program. `.ci/run` installs them all, so there it fails."""
    if not present:
        (pytest.fail if os.environ.get("TUNELOOP_TEST_SERVICES") == "required" else pytest.skip)(reason)
