import runpy
from pathlib import Path

import pytest

EXAMPLE_DIRECTORY = Path(__file__).parent.parent / "examples"
# test_user_models.py trains own_model.py.
EXAMPLES = sorted(set(EXAMPLE_DIRECTORY.glob("*.py")) - {EXAMPLE_DIRECTORY / "own_model.py"})


@pytest.mark.parametrize("path", EXAMPLES, ids=lambda path: path.stem)
def test_example_learns_in_few_steps(path):
    assert runpy.run_path(str(path))["main"](steps=80) > 0.65
