"""Compiling once, and keeping the machine code for later runs."""

import importlib.util
import sys
from collections.abc import Callable
from functools import cache
from hashlib import sha256
from typing import Any

import numba
from numba.core.types.function_type import CompileResultWAP

from verdictmri.atomic import replace_bytes
from verdictmri.fusion.code_folder import COMPILING, code_folder


def compile_function(function: Callable[..., Any], signature: Any) -> Any:
    """Machine code that releases the interpreter lock."""
    with COMPILING:
        return _compiled(function, signature)


def compile_source(source: str, name: str, signature: Any) -> Any:
    """The same for the function `name` of a module that was just written. Numba caches only what lies in a file.

    The result can be given to other compiled functions, which then call it.
    """
    with COMPILING:
        compiled = _compiled(getattr(_module(source), name), signature)
        return _address(compiled, signature)


@cache
def _address(compiled: Any, signature: Any) -> Any:
    """Numba would otherwise look it up anew for each call."""
    return CompileResultWAP(compiled.overloads[signature.args])


@cache
def _compiled(function: Callable[..., Any], signature: Any) -> Any:
    config: Any = numba.config
    usual, config.CACHE_DIR = config.CACHE_DIR, str(code_folder())
    try:
        return numba.njit(signature, cache=True, nogil=True, error_model="numpy", _nrt=False)(function)
    finally:
        config.CACHE_DIR = usual


@cache
def _module(source: str) -> Any:
    path = code_folder() / f"verdictmri_model_{sha256(source.encode()).hexdigest()[:16]}.py"
    if not path.exists() or path.read_text() != source:
        replace_bytes(path, source.encode())
    specification: Any = importlib.util.spec_from_file_location(path.stem, path)
    sys.modules[path.stem] = module = importlib.util.module_from_spec(specification)
    specification.loader.exec_module(module)
    return module
