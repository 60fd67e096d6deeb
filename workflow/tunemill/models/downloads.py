"""Whether a download failed because the network is down, or because the model does not exist."""

import http.client
import socket
import ssl
import urllib.error
from collections.abc import Iterator
from contextlib import contextmanager

from tunemill.errors import NetworkError, causes
from tunemill.support.text import one_line

_TRY_LATER = (408, 429)
_CONNECTION_FAULTS = (
    ConnectionError,
    TimeoutError,
    socket.gaierror,
    ssl.SSLError,
    urllib.error.URLError,
    http.client.IncompleteRead,
)
# By package and name, since which HTTP client is installed depends on huggingface_hub's version.
_CLIENT_FAULTS = {
    ("httpx2", "TransportError"),
    ("httpx", "TransportError"),
    ("requests", "ConnectionError"),
    ("requests", "Timeout"),
    ("requests", "ChunkedEncodingError"),
}
_NOT_CACHED = ("huggingface_hub", "LocalEntryNotFoundError")


@contextmanager
def network_faults(model: str) -> Iterator[None]:
    """Libraries wrap a failed download in errors of their own, so the whole chain is read."""
    try:
        yield
    except Exception as error:
        if (fault := _network_fault(error)) is None:
            raise
        raise NetworkError(
            f"cannot download {model} ({one_line(str(fault), 200)}); "
            "check the network or the proxy, and run again"
        ) from error


def _network_fault(error: Exception) -> BaseException | None:
    for cause in causes(error):
        if status := _http_status(cause):
            return cause if status >= 500 or status in _TRY_LATER else None
        if isinstance(cause, _CONNECTION_FAULTS) or _classes(cause) & _CLIENT_FAULTS:
            return cause
    # In offline mode no request is made.
    return next((cause for cause in causes(error) if _NOT_CACHED in _classes(cause)), None)


def _classes(error: BaseException) -> set[tuple[str, str]]:
    return {(each.__module__.partition(".")[0], each.__name__) for each in type(error).__mro__}


def _http_status(error: BaseException) -> int | None:
    if isinstance(error, urllib.error.HTTPError):
        return error.code
    return getattr(getattr(error, "response", None), "status_code", None)
