"""The training steps of other libraries that ``conformance list`` names."""

import pytest


@pytest.mark.slow
def test_the_installed_trainer_of_transformers_conforms(command):
    pytest.importorskip("transformers")
    pytest.importorskip("accelerate")
    code, output = command("check", "hf-trainer", "--level=quick", "--world-sizes=2", "-k", "prompts or last_row")
    assert code == 0, output
    assert "judged the gradients, updates and clipping" in output
