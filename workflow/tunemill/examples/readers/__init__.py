"""The kinds of `data`: one file for each, registered here."""

from collections.abc import Callable, Iterator

from tunemill.examples.items import Item
from tunemill.examples.readers import arrays, function, images, texts
from tunemill.examples.readers.base import Request
from tunemill.models.data import Kind

READERS: dict[Kind, Callable[[Request], Iterator[Item]]] = {
    "arrays": arrays.read,
    "function": function.read,
    "texts": texts.read,
    "images": images.read,
}
