"""Gives each coroutine of the SDK a blocking form, so that nothing is written twice.

All logic is `async def`, and does its I/O through a wire. The blocking wire never suspends, so one
step runs such a coroutine to its end, with no event loop and no thread. An object's mode says
whether its methods take that step, or hand the coroutine to their caller.
"""

from collections.abc import AsyncGenerator, Callable, Coroutine, Generator
from functools import wraps
from types import MethodType
from typing import Any, Concatenate, Generic, ParamSpec, TypeVar, cast, overload

P = ParamSpec("P")
R = TypeVar("R")


class Blocking:
    """For type annotations: `Process[Blocking]` and `Files[Blocking]` come from a `Sandbox`."""


class Async:
    """For type annotations: `Process[Async]` and `Files[Async]` come from an `AsyncSandbox`."""


Mode = TypeVar("Mode", bound=Blocking | Async)


class Modal(Generic[Mode]):
    _mode: type[Mode]


def finish(coroutine: Coroutine[Any, Any, R]) -> R:
    try:
        coroutine.send(None)
    except StopIteration as end:
        return cast(R, end.value)
    coroutine.close()
    raise TypeError("a blocking call can't wait for async code; use AsyncSandbox")


def iterate(items: AsyncGenerator[R, None]) -> Generator[R, None, None]:
    try:
        while True:
            yield finish(items.asend(None))
    except StopAsyncIteration:
        return
    finally:
        finish(items.aclose())


class _Method:
    def __init__(self, function: Callable[..., Any], drive: Callable[[Any], Any]) -> None:
        blocking = wraps(function)(lambda *args, **kwargs: drive(function(*args, **kwargs)))
        self._forms: dict[type, Callable[..., Any]] = {Async: function, Blocking: blocking}

    def _bind(self, target: Any, owner: Any) -> Any:
        form = self._forms[getattr(owner if target is None else target, "_mode", Async)]
        return form if target is None else MethodType(form, target)


class operation(_Method, Generic[P, R]):
    """A method that returns its result, or a coroutine of it."""

    def __init__(self, function: Callable[Concatenate[Any, P], Coroutine[Any, Any, R]]) -> None:
        super().__init__(function, finish)

    @overload
    def __get__(self, it: Modal[Blocking], owner: Any) -> Callable[P, R]: ...
    @overload
    def __get__(self, it: Modal[Async], owner: Any) -> Callable[P, Coroutine[Any, Any, R]]: ...
    def __get__(self, it: Any, owner: Any) -> Any:
        return self._bind(it, owner)


class class_operation(_Method, Generic[P, R]):
    """The same for a class method."""

    def __init__(self, function: Callable[Concatenate[Any, P], Coroutine[Any, Any, R]]) -> None:
        super().__init__(function, finish)

    @overload
    def __get__(self, it: Any, owner: type[Modal[Blocking]]) -> Callable[P, R]: ...
    @overload
    def __get__(
        self, it: Any, owner: type[Modal[Async]]
    ) -> Callable[P, Coroutine[Any, Any, R]]: ...
    def __get__(self, it: Any, owner: Any) -> Any:
        return self._bind(owner, owner)


class streaming(_Method, Generic[P, R]):
    """A method that returns a generator, or an async one."""

    def __init__(self, function: Callable[Concatenate[Any, P], AsyncGenerator[R, None]]) -> None:
        super().__init__(function, iterate)

    @overload
    def __get__(self, it: Modal[Blocking], owner: Any) -> Callable[P, Generator[R, None, None]]: ...
    @overload
    def __get__(self, it: Modal[Async], owner: Any) -> Callable[P, AsyncGenerator[R, None]]: ...
    def __get__(self, it: Any, owner: Any) -> Any:
        return self._bind(it, owner)
