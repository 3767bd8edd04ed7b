"""From a diffusion model's name to its files, without loading it."""

from pathlib import Path

from dtape_cli import assets
from dtape_cli.datasets.names import CIFAR_SIZE
from dtape_cli.diffusion.settings import DDPM, PHOTO
from dtape_cli.diffusion.small.folder import SmallModel, small_model_in
from dtape_cli.diffusion.unet.checkpoint import DiffusionCheckpoint, find_checkpoint, obtain_checkpoint

Model = SmallModel | DiffusionCheckpoint  # each has a `digest`, and the one `size` that it takes, or None for any


def model_name(given: str | Path | None, size: int) -> str:
    """The default for this size; and for a folder, a name that does not depend on the working directory."""
    if given is None:
        return DDPM if size == CIFAR_SIZE else PHOTO
    folder = Path(given).expanduser()
    return str(folder.resolve()) if given != PHOTO and folder.is_dir() else str(given)


def find_small_model(name: str) -> SmallModel | None:
    return small_model_in(assets.PHOTO_MODEL if name == PHOTO else Path(name))


def find_model(name: str) -> Model | None:
    """On this machine alone."""
    return find_small_model(name) or find_checkpoint(name)


def obtain_model(name: str) -> Model:
    return find_small_model(name) or obtain_checkpoint(name)
