"""The user's own code, which the config names as `path:FILE,class:NAME` or `...,function:NAME`."""

import ast
import hashlib
import importlib.machinery
import importlib.util
import re
import sys
from collections.abc import Iterator
from pathlib import Path
from types import FunctionType, ModuleType
from typing import Any

from tunemill.config.base import suggest
from tunemill.errors import TunemillError

PREFIX = "path:"


def split_reference(ref: str, kind: str = "class") -> tuple[str, str]:
    """The file and the name in `FILE,class:NAME` or `FILE,function:NAME`."""
    match = re.fullmatch(rf"(.+),\s*{kind}:\s*(\w+)", ref)
    if not match:
        raise TunemillError(f"path:{ref} names no {kind}; write path:FILE,{kind}:NAME")
    return match[1].strip(), match[2]


def load_class(file: Path, name: str) -> Any:
    return _load(file, name, "class", type)


def load_function(file: Path, name: str) -> Any:
    return _load(file, name, "function", FunctionType)


def _load(file: Path, name: str, kind: str, cls: type) -> Any:
    namespace = vars(_import_file(file))
    if name not in namespace:
        defined = [each for each, value in namespace.items() if isinstance(value, cls)]
        fix = suggest(name, defined) if defined else "define it there"
        raise TunemillError(f"{file} has no {kind} {name}; {fix}")
    return namespace[name]


def local_modules(file: Path) -> list[Path]:
    """The file, and the Python files around it that it imports, directly or not."""
    roots = _import_roots(file)
    found = [file]
    for module in found:  # grows as it is read
        for candidate in _imported_files(module, roots):
            if candidate not in found and candidate.is_file():
                found.append(candidate)
    return found


def _import_roots(file: Path) -> list[Path]:
    """The file's folder, as for a script; and the folder above its package, if it is in one."""
    outside = (folder for folder in file.parents if not (folder / "__init__.py").is_file())
    return [file.parent, next(outside, file.parent)]


def _imported_files(file: Path, roots: list[Path]) -> Iterator[Path]:
    try:
        tree = ast.parse(file.read_bytes())
    except (OSError, SyntaxError, ValueError, RecursionError):
        return  # importing the file meets the same fault, and reports it
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            for alias in node.names:
                yield from _module_files(roots, alias.name.split("."))
        elif isinstance(node, ast.ImportFrom):
            starts = list(file.parents[node.level - 1 : node.level]) if node.level else roots
            package = node.module.split(".") if node.module else []
            for alias in node.names:
                yield from _module_files(starts, [*package, alias.name])


def _module_files(roots: list[Path], dotted_name: list[str]) -> Iterator[Path]:
    for folder in roots:
        for part in dotted_name:
            yield folder / f"{part}.py"
            folder /= part
            yield folder / "__init__.py"


def _import_file(file: Path) -> ModuleType:
    folder, root = _import_roots(file)
    sys.path[:0] = [str(root), str(folder)]
    # Cached bytecode would hide an edit that keeps a file's size and falls in the same second.
    sys.dont_write_bytecode = True
    package = folder.relative_to(root).parts
    stem = file.stem.replace(".", "_")
    if ".".join([*package, stem]) in sys.modules:
        stem += "_" + hashlib.sha256(bytes(file)).hexdigest()[:8]
    name = ".".join([*package, stem])
    loader = importlib.machinery.SourceFileLoader(name, str(file))
    spec = importlib.util.spec_from_file_location(name, file, loader=loader)
    assert spec is not None
    module = sys.modules[name] = importlib.util.module_from_spec(spec)
    exec(loader.source_to_code(file.read_bytes(), str(file)), vars(module))
    return module
