"""From clean images to a model's folder, within a time and across interruptions."""

import time
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import safetensors.torch
import torch
from torch import Tensor

from dtape_cli.checkpoints import Format
from dtape_cli.datasets.base import Shift, Source
from dtape_cli.datasets.dataset import Dataset
from dtape_cli.datasets.pixels import Pixels, allocate, image_keys
from dtape_cli.devices import to_tensor
from dtape_cli.diffusion.reference import Reference, measure_reference
from dtape_cli.diffusion.small.examples import MOST_SIGMA
from dtape_cli.diffusion.small.folder import CHECKPOINT, PICTURE, REFERENCE, WEIGHTS, Config
from dtape_cli.diffusion.small.scoring import Score, picture, score
from dtape_cli.diffusion.small.trainer import WIDTHS, Trainer
from dtape_cli.digests import digest_of
from dtape_cli.errors import UserError
from dtape_cli.files import remove_partial_files, require_empty_folder, write_atomically
from dtape_cli.interruption import deferred_interrupts, save_interval
from dtape_cli.progress import Progress, log

TRAINING = Format("training", 1)
USUAL_SIZE, LARGEST_OWN_SIZE, SMALLEST_SIZE = 224, 256, 8
FEWEST_IMAGES, MOST_HELD_OUT = 8, 16
MOST_BYTES = 10**9
READING_SHARE = 0.2  # of the time; large photographs are slow to decode
CLOSING_SHARE, CLOSING_SECONDS = 0.1, 8  # the lesser is kept for starting up, scoring and writing


@dataclass
class Trained:
    folder: Path
    size: int
    images: int
    held_out: int
    steps: int
    seconds: float
    scores: list[Score]
    picture: Path


def _choose_size(source: Source, size: int | None) -> int:
    if size is None:
        own = source.own_size()
        size = own if own and own <= LARGEST_OWN_SIZE else USUAL_SIZE
    if size < SMALLEST_SIZE:
        raise UserError(
            f"Pictures of {size} pixels are too small to train on. Give a `size` of {SMALLEST_SIZE} or more."
        )
    return size


def _read(source: Source, size: int, most: int, deadline: float) -> tuple[Pixels, int]:
    """In a random order, so that any first part stands for the whole. Also gives how many files that took."""
    rows = np.random.default_rng(0).permutation(source.count)[:most]
    dataset = Dataset(source, size, passes_over_unreadable=True).with_rows(rows)
    pixels, count, tried = allocate(len(rows), size, source.name), 0, 0
    for positions in dataset.chunks():
        chunk = dataset.read(Shift(), positions)[dataset.is_readable(Shift(), positions)]
        pixels[count : count + len(chunk)] = chunk
        count += len(chunk)
        tried += len(positions)
        if time.monotonic() > deadline:
            break
    return pixels[:count], tried


def _write_tensors(path: Path, tensors: dict[str, Tensor]) -> None:
    halved = {name: tensor.detach().cpu().half().contiguous() for name, tensor in tensors.items()}
    write_atomically(path, safetensors.torch.save(halved))


def _optimise(trainer: Trainer, started: float, seconds: float, checkpoint: Path, header: dict[str, Any]) -> None:
    """`started` lies back by the time that earlier attempts took."""

    def save() -> float:
        TRAINING.write(checkpoint, header | {"seconds": time.monotonic() - started, "trainer": trainer.state()})
        return time.monotonic()

    saved_at = save()
    progress = Progress("Training, in seconds", round(seconds), int(saved_at - started))
    with progress, deferred_interrupts() as interrupts:
        while not interrupts:
            elapsed = time.monotonic() - started
            if elapsed >= seconds and trainer.steps:
                break
            loss = trainer.step(max(0.0, 1 - elapsed / seconds))
            progress.advance(int(elapsed) - progress.done, f"step {trainer.steps:,}, loss {loss:.3f}")
            if time.monotonic() - saved_at >= save_interval():
                saved_at = save()
        save()


def train(
    source: Source, folder: Path, minutes: float, size: int | None, seed: int, device: torch.device, force: bool
) -> Trained:
    started = time.monotonic()
    if not 0 < minutes < float("inf"):
        raise UserError(f"`minutes` is {minutes}. Give a number above 0.")
    if source.corruptions:
        raise UserError(f"{source.name} is a corrupted benchmark. Train on clean images.")
    if source.count < FEWEST_IMAGES:
        raise UserError(f"{source.name} has {source.count} images, and training needs {FEWEST_IMAGES}. Give more.")
    size = _choose_size(source, size)
    checkpoint = folder / CHECKPOINT
    saved = None if force else TRAINING.read_if_sound(checkpoint)
    if saved:
        pixels, tried = _read(source, size, saved["images"], float("inf"))
        started = time.monotonic() - saved["seconds"]
    else:
        require_empty_folder(folder, force or checkpoint.exists())
        most = max(FEWEST_IMAGES, MOST_BYTES // (3 * size**2))
        pixels, tried = _read(source, size, most, started + READING_SHARE * 60 * minutes)
    digest = digest_of([image_keys(pixels).tobytes().hex(), seed])
    if saved and saved["digest"] != digest:
        raise UserError(f"{folder} has a training on other images, size or seed. Add `force` to start afresh.")

    held_out, pixels = np.split(pixels, [min(MOST_HELD_OUT, len(pixels) // 4)])
    log.info(f"Training on {len(pixels):,} of {source.count:,} images at {size} pixels, on {device}.")
    trainer = Trainer(pixels, seed, device)
    if saved:
        trainer.load_state(saved["trainer"])
        log.info(f"Resuming after step {trainer.steps:,}.")
    reference = Reference.from_tensors(saved["reference"]) if saved else measure_reference(pixels)
    header = {"digest": digest, "images": tried, "reference": reference.tensors()}
    seconds = 60 * minutes - min(CLOSING_SHARE * 60 * minutes, CLOSING_SECONDS)
    _optimise(trainer, started, seconds, checkpoint, header)

    network = trainer.network
    clean = to_tensor(held_out, device)
    scores = score(network, clean)
    write_atomically(folder / PICTURE, picture(network, clean))
    _write_tensors(folder / WEIGHTS, network.state_dict())
    _write_tensors(folder / REFERENCE, reference.tensors())
    training = {"size": size, "images": len(pixels), "steps": trainer.steps, "minutes": minutes, "seed": seed}
    Config(network.patch, WIDTHS, MOST_SIGMA, training).write(folder)
    remove_partial_files(folder)
    checkpoint.unlink()
    elapsed = time.monotonic() - started
    return Trained(folder, size, len(pixels), len(held_out), trainer.steps, elapsed, scores, folder / PICTURE)
