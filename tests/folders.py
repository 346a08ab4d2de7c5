"""The folders that tests read from."""

import os
from pathlib import Path

TESTS = Path(__file__).parent
FIXTURES = TESTS / "fixtures"
ROOT = TESTS.parent
# The dependencies may be found only through these. They are absolute, since commands start in other folders.
GIVEN_PATH = [os.path.abspath(each) for each in os.environ.get("PYTHONPATH", "").split(os.pathsep) if each]


def python_path(*folders):
    """Returns a PYTHONPATH with these folders, and then those that pytest was started with."""
    return os.pathsep.join([*map(str, folders), *GIVEN_PATH])
