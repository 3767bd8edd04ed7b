"""The folder of a small model, read without torch. docs/formats.md describes it."""

import json
from dataclasses import asdict, dataclass
from functools import cached_property
from pathlib import Path
from typing import Annotated, ClassVar

from msgspec import Meta, convert

from dtape_cli.datasets.stamps import file_stamp
from dtape_cli.digests import digest_of, file_digest
from dtape_cli.errors import UserError, first_line, require_known_version
from dtape_cli.files import write_atomically

FORMAT_VERSION = 1
CONFIG, WEIGHTS, REFERENCE = "denoiser.json", "denoiser.safetensors", "reference.safetensors"
PICTURE, CHECKPOINT = "denoising.png", "training.ckpt"


@dataclass(frozen=True)
class Config:
    patch: Annotated[int, Meta(ge=1, le=64)]
    widths: Annotated[list[Annotated[int, Meta(ge=1, le=2**16)]], Meta(min_length=1, max_length=8)]
    most_sigma: Annotated[float, Meta(ge=0.1)]
    training: dict[str, float]  # how it was made; this changes no projection

    def write(self, folder: Path) -> None:
        fields = {"format_version": FORMAT_VERSION, **asdict(self)}
        write_atomically(folder / CONFIG, json.dumps(fields, indent=1).encode() + b"\n")


@dataclass(frozen=True)
class SmallModel:
    folder: Path
    stamp: bytes  # so that a model that was trained again is another
    size: ClassVar[None] = None  # it takes any

    @cached_property
    def config(self) -> Config:
        path = self.folder / CONFIG
        try:
            fields = json.loads(path.read_bytes())
            require_known_version(path, fields.pop("format_version"), FORMAT_VERSION)
            return convert(fields, Config)
        except (ValueError, TypeError, KeyError, AttributeError) as error:
            raise UserError(f"{path} is damaged ({first_line(error)}). Copy or train the model again.") from error

    @property
    def weights(self) -> Path:
        return self.folder / WEIGHTS

    @cached_property
    def digest(self) -> str:
        shape = [self.config.patch, self.config.widths, self.config.most_sigma]
        return digest_of([file_digest(self.weights), file_digest(self.folder / REFERENCE), shape])


def small_model_in(folder: Path) -> SmallModel | None:
    if (folder / CHECKPOINT).exists():
        raise UserError(f"`dtape train` has not finished {folder}. Run it again.")
    if not (folder / CONFIG).exists():
        return None
    for name in (WEIGHTS, REFERENCE):
        if not (folder / name).exists():
            raise UserError(f"{folder / name} is missing. Copy the whole folder that `dtape train` wrote.")
    return SmallModel(folder, file_stamp(folder / WEIGHTS))
