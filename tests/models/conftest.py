import pytest
import torch


@pytest.fixture(autouse=True)
def all_models_selected(monkeypatch):
    monkeypatch.delenv("TORCHBENCH_ONLY_MODELS", raising=False)


@pytest.fixture(scope="module", autouse=True)
def one_thread():
    """Beside another test process, OpenMP's spinning makes small operators far slower."""
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    yield
    torch.set_num_threads(threads)
