"""The benchmarks beside the report run. Nothing here depends on how long they take."""

import pytest

from benchmarks import every_optimizer


@pytest.mark.parametrize("name", ["lookahead", "dpsgd", "prodigy"])
def test_optimizers_with_unusual_arguments_are_measured_fused_and_plain(name, monkeypatch):
    monkeypatch.setattr(every_optimizer, "ROUNDS", 1)
    assert every_optimizer.measure(name, [(64, 64)])["peak_memory"] == pytest.approx(1, abs=0.01)
