"""Each sampler's settings, as data. They are part of the cache key, so this module needs no torch.

Raise a sampler's `version` whenever its output changes for the same settings.
"""

import math
from dataclasses import asdict, dataclass, fields
from typing import Any, ClassVar

from dtape_cli.errors import UserError, require_choice

PRECISIONS = ("fp32", "fp16", "bf16", "int8")  # most precise first
DDPM, PHOTO = "google/ddpm-cifar10-32", "photo"
GRADIENT_COST = 2.3  # in passes
NORMS = ("l2", "squared")
RANGES = {
    "alpha": (0, 1), "scale": (1, 64), "guidance": (0, 1e6), "start": (0, 10**6), "steps": (1, 10**6),
    "level": (0.01, 100), "overshoot": (0.1, 10), "sigma": (0.01, 100),
}  # fmt: skip


@dataclass(frozen=True)
class Sampler:
    name: ClassVar[str]
    needs_gradient: ClassVar[bool] = False

    def __post_init__(self) -> None:
        for field in fields(self):
            value = getattr(self, field.name)
            low, high = RANGES.get(field.name, (-math.inf, math.inf))
            if isinstance(value, int | float) and not low <= value <= high:
                raise UserError(f"`{field.name}={value}` is out of range. Give a value from {low} to {high}.")
            if field.type is float:  # 1 and 1.0 must give one key
                object.__setattr__(self, field.name, float(value))

    @property
    def version(self) -> int:
        return 1

    @property
    def passes(self) -> int:
        """UNet passes an image."""
        return 1

    @property
    def cost(self) -> float:
        """In passes without a gradient."""
        return self.passes * (GRADIENT_COST if self.needs_gradient else 1)

    def _changed(self) -> dict[str, Any]:
        defaults = asdict(type(self)())
        return {key: value for key, value in asdict(self).items() if value != defaults[key]}

    @property
    def label(self) -> str:
        """The name, with the settings that differ from the defaults."""
        changed = ", ".join(f"{key}={value}" for key, value in self._changed().items())
        return f"{self.name}({changed})" if changed else self.name

    @property
    def arguments(self) -> dict[str, Any]:
        """What a user gives to choose it."""
        return {"sampler": self.name} | self._changed()

    def describe(self) -> dict[str, Any]:
        return {"name": self.name, "version": self.version, **asdict(self)}


@dataclass(frozen=True)
class Fast(Sampler):
    name = "fast"
    level: float = 0.22  # the least total noise, on the scale [-1, 1]
    overshoot: float = 1.0  # the UNet is told of this many times the noise that there is
    scale: int = 4
    alpha: float = 0.9


@dataclass(frozen=True)
class Restore(Fast):
    name = "restore"
    level: float = 0.1

    @property
    def version(self) -> int:
        return 2


@dataclass(frozen=True)
class Blur(Sampler):
    name = "blur"
    sigma: float = 0.9

    @property
    def passes(self) -> int:
        return 0


@dataclass(frozen=True)
class Iterative(Sampler):
    start: int = 999  # the timestep that the input is noised to
    steps: int = 1000  # evenly spaced from there to 0; never more than there are timesteps
    scale: int = 1

    def __post_init__(self) -> None:
        super().__post_init__()
        object.__setattr__(self, "steps", min(self.steps, self.start + 1))

    @property
    def passes(self) -> int:
        return self.steps

    @property
    def is_strided(self) -> bool:
        return self.steps <= self.start

    @property
    def version(self) -> int:
        return 2 if self.is_strided else 1


@dataclass(frozen=True)
class Ilvr(Iterative):
    name = "ilvr"
    start: int = 70
    steps: int = 4
    scale: int = 4
    alpha: float = 0.9

    @property
    def version(self) -> int:
        return 2


@dataclass(frozen=True)
class Paper(Iterative):
    name = "paper"
    needs_gradient = True
    guidance: float = 1 / 9
    alpha: float = 0.9
    norm: str = "l2"

    def __post_init__(self) -> None:
        super().__post_init__()
        require_choice("norm", self.norm, NORMS)


@dataclass(frozen=True)
class Dda(Iterative):
    name = "dda"
    needs_gradient = True
    start: int = 494
    steps: int = 50
    scale: int = 4
    guidance: float = 3.0


SAMPLERS: dict[str, type[Sampler]] = {kind.name: kind for kind in (Fast, Restore, Paper, Ilvr, Dda, Blur)}
PLUS_VIEWS = (Restore(), Restore(level=0.35))
LARGEST_THUMBNAIL = 96  # pixels a side; above that, dtape-plus has other views


def plus_views(size: int) -> tuple[Sampler, ...]:
    """What dtape-plus needs."""
    return PLUS_VIEWS[:1] if size > LARGEST_THUMBNAIL else PLUS_VIEWS


def parse_precision(name: str | None) -> str | None:
    """None leaves the choice to dtape."""
    require_choice("precision", name or "auto", ("auto", *PRECISIONS))
    return None if name == "auto" else name


def make_sampler(name: str, **settings: Any) -> Sampler:
    require_choice("sampler", name, SAMPLERS)
    known = [field.name for field in fields(SAMPLERS[name])]
    if foreign := [key for key in settings if key not in known]:
        raise UserError(f"The sampler '{name}' has no `{foreign[0]}`. Its options are `{'`, `'.join(known)}`.")
    return SAMPLERS[name](**settings)


def described_sampler(description: dict[str, Any]) -> Sampler | None:
    """The inverse of `describe`. None for a sampler, or a version of one, that this release does not compute."""
    kind = SAMPLERS.get(description["name"])
    settings = {key: value for key, value in description.items() if key not in ("name", "version")}
    if kind is None or settings.keys() - {field.name for field in fields(kind)}:
        return None
    sampler = kind(**settings)
    return sampler if sampler.version == description["version"] else None
