"""Writes the Python functions of the warm path, which have no loops and look nothing up."""

import builtins
import functools
from collections.abc import Callable, Iterable
from types import CodeType, FunctionType
from typing import Any


class Writer:
    """One function's statements. All its data goes by name, so that functions of one structure share a text."""

    def __init__(self, parameters: Iterable[str]) -> None:
        self._lines = [f"def generated({', '.join(parameters)}):"]
        self._constants: dict[str, Any] = {"__builtins__": builtins}

    def constant(self, value: object) -> str:
        self._constants[name := f"c{len(self._constants)}"] = value
        return name

    def call(self, function: object, *arguments: str) -> str:
        return f"{self.constant(function)}({', '.join(arguments)})"

    def add(self, *statements: str) -> None:
        self._lines += [f"    {each}" for each in statements]

    def function(self) -> Callable[..., Any]:
        # A copy of the code, since the interpreter specialises that for one set of globals.
        return FunctionType(_compiled("\n".join(self._lines)).replace(), self._constants)


@functools.lru_cache(maxsize=256)
def _compiled(text: str) -> CodeType:
    return next(each for each in compile(text, "<miopy>", "exec").co_consts if isinstance(each, CodeType))
