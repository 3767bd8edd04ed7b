"""The types of options, with the values that each may take."""

import math
from typing import Annotated, NamedTuple


class Range(NamedTuple):
    low: float
    high: float = math.inf


Share = Annotated[float, Range(0, 1)]
Amount = Annotated[float, Range(0)]
PositiveAmount = Annotated[float, Range(1e-9)]
Count = Annotated[int, Range(0)]
PositiveCount = Annotated[int, Range(1)]
