import pytest


@pytest.fixture(autouse=True)
def all_models_selected(monkeypatch):
    monkeypatch.delenv("TORCHBENCH_ONLY_MODELS", raising=False)
