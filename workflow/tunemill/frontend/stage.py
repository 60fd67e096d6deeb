"""The released import path of `tunemill.importer.stage.find_wrong_operator`."""

from tunemill.importer.stage import find_wrong_operator

__all__ = ["find_wrong_operator"]
