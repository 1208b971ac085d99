"""Code that is loaded on request: the user's own loss or reward, and optional libraries."""

import importlib.util
import os
import sys
import sysconfig
import traceback
from collections.abc import Callable
from functools import cache
from importlib.machinery import ModuleSpec
from pathlib import Path
from types import ModuleType
from typing import Any

from largepref.errors import UserError, first_line
from largepref.files import digest_files

# Aliases are submodules of this module, so that importing one in a new process installs `_AliasFinder` first.
__path__: list[str] = []
_ALIAS_PREFIX = f"{__name__}.file_"


def load_function(key: str, name: str) -> Callable[..., Any]:
    """`name` is `file.py:function` or `package.module:function`, and `key` the setting that gave it."""
    place, _, attribute = name.rpartition(":")
    if not place:
        raise UserError(f"{key}: name the function too, as in {name}:my_function")
    if place.endswith(".py") and not Path(place).is_file():
        raise UserError(f"{key}: no such file: {place}")
    try:
        path = Path(place).resolve()
        module = _run_file(path, path.read_bytes()) if place.endswith(".py") else importlib.import_module(place)
    except Exception as error:
        raise UserError(f"{key}: importing {place} raised {described(error)}") from error
    if not callable(function := getattr(module, attribute, None)):
        raise UserError(f"{key}: {place} has no function {attribute}")
    return function


def source_digest(name: str) -> str | None:
    """Of the file that `file.py:function` names."""
    place = name.rpartition(":")[0]
    return digest_files([Path(place)]) if place.endswith(".py") else None


@cache
def _run_file(path: Path, source: bytes) -> ModuleType:
    """Once for each content, so that a notebook's next run sees a corrected file."""
    spec = importlib.util.spec_from_file_location(_get_module_name(path), path)
    assert spec
    module = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    exec(compile(source, path, "exec"), vars(module))
    return module


def _get_module_name(path: Path) -> str:
    """A name under which the workers of a process pool, which are not forked, can import the file too."""
    if str(path.parent) not in sys.path:
        sys.path.append(str(path.parent))  # also for the modules beside it
    importlib.invalidate_caches()
    spec = None if "." in path.stem or path.stem in sys.modules else importlib.util.find_spec(path.stem)
    if spec and spec.origin and Path(spec.origin).resolve() == path:
        return path.stem
    return _ALIAS_PREFIX + bytes(path).hex()


class _AliasFinder:
    """Imports a file whose own name is taken, such as math.py, from the path that its alias encodes."""

    @staticmethod
    def find_spec(name: str, path: object = None, target: object = None) -> ModuleSpec | None:
        if not name.startswith(_ALIAS_PREFIX):
            return None
        location = os.fsdecode(bytes.fromhex(name.removeprefix(_ALIAS_PREFIX)))
        return importlib.util.spec_from_file_location(name, location)


sys.meta_path.append(_AliasFinder)


def optional(module: str, purpose: str) -> ModuleType:
    """A library that only some runs need."""
    try:
        return importlib.import_module(module)
    except ImportError:
        package = module.replace("_", "-")
        raise UserError(f"{purpose} needs {package}; install it with: pip install {package}") from None


def described(error: Exception) -> str:
    """An error in the user's code, with the line of theirs that it came from."""
    libraries = ("<", str(Path(__file__).parent), *map(sysconfig.get_path, ("stdlib", "purelib", "platlib")))
    theirs = [frame for frame in traceback.extract_tb(error.__traceback__) if not frame.filename.startswith(libraries)]
    place = f" ({theirs[-1].filename}, line {theirs[-1].lineno})" if theirs else ""
    return f"{type(error).__name__}: {first_line(error)}{place}"
