"""A batch's projections, each made when a method first asks for it."""

from collections.abc import Callable, Iterable, Sequence
from functools import cache
from typing import Any

from torch import Tensor


class LazyViews(Sequence[Tensor]):
    def __init__(self, makers: Iterable[Callable[[], Tensor]]) -> None:
        self._makers = [cache(make) for make in makers]

    def __len__(self) -> int:
        return len(self._makers)

    def __getitem__(self, index: Any) -> Any:
        return self._makers[index]()
