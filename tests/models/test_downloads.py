import sys

import pytest
import requests
from huggingface_hub.errors import LocalEntryNotFoundError

from tunemill.errors import NetworkError
from tunemill.models.downloads import network_faults


@pytest.mark.parametrize(
    ("error", "raised"),
    [
        (KeyError("no such layer"), KeyError),
        (requests.ConnectTimeout("slow"), NetworkError),
        (LocalEntryNotFoundError("offline"), NetworkError),
    ],
)
def test_errors_are_told_apart_whichever_client_the_hub_uses(monkeypatch, error, raised):
    monkeypatch.setitem(sys.modules, "httpx2", None)
    with pytest.raises(raised), network_faults("org/net"):
        raise error
