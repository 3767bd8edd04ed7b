"""RobustBench's "Standard" WRN-28-10. It has no published checksum, so its clean accuracy stands in for one."""

import math
import shutil
from pathlib import Path

import numpy as np
import torch

from dtape_cli.classifiers.loading import STANDARD, STANDARD_FILE, find_standard, load_classifier
from dtape_cli.datasets.base import Shift, Source
from dtape_cli.datasets.dataset import Dataset
from dtape_cli.datasets.names import CIFAR_SIZE
from dtape_cli.devices import to_tensor
from dtape_cli.downloading import download, refuse_error_page
from dtape_cli.errors import UserError
from dtape_cli.files import atomic_file, require_writable
from dtape_cli.progress import Progress, log

URL = "https://drive.usercontent.google.com/download?id=1t98aEuzeTL8P7Kpd5DIrCoCL21BNZUhC&export=download&confirm=t"
PUBLISHED_ACCURACY = 94.78
IMAGES_ON_A_CPU, BATCH = 2000, 100


def tolerance(scored: int, total: int) -> float:
    """In points: four standard errors of scoring only a part of the test set, and a little for rounding."""
    variance = PUBLISHED_ACCURACY * (100 - PUBLISHED_ACCURACY) / scored * (1 - scored / total)
    return 0.1 + 4 * math.sqrt(variance)


def require_published_accuracy(weights: Path, origin: object, test_set: Source, device: torch.device) -> None:
    refuse_error_page(weights, origin)
    model = load_classifier(STANDARD, weights, device=device).model
    dataset = Dataset(test_set, CIFAR_SIZE, IMAGES_ON_A_CPU if device.type == "cpu" else None)
    assert test_set.labels is not None
    labels, right = test_set.labels[dataset.rows], 0
    with Progress("Checking the model", len(dataset)) as progress:
        for start in range(0, len(dataset), BATCH):
            pixels = dataset.read(Shift(), np.arange(start, min(start + BATCH, len(dataset))))
            predicted = model(to_tensor(pixels, device)).argmax(1).cpu().numpy()
            right += int((predicted == labels[start : start + BATCH]).sum())
            progress.advance(len(predicted))
            accuracy = 100 * right / progress.done
            if abs(accuracy - PUBLISHED_ACCURACY) > tolerance(progress.done, test_set.count):
                raise UserError(
                    f"{origin} is {accuracy:.1f}% accurate on {progress.done:,} clean images, and the published model "
                    f"is {PUBLISHED_ACCURACY}%. It is another model; remove it and get the Standard one."
                )
    log.info(
        f"The model is {accuracy:.2f}% accurate on {len(dataset):,} clean images; {PUBLISHED_ACCURACY}% is published."
    )


def fetch_standard(
    models: Path, test_set: Source, device: torch.device, mirror: str | None, by_hand: Path | None
) -> Path:
    path = models / STANDARD_FILE
    if existing := by_hand or find_standard(models):
        require_published_accuracy(existing, existing, test_set, device)
        if not path.exists():
            with existing.open("rb") as original, atomic_file(path) as copy:
                shutil.copyfileobj(original, copy)
        elif not path.samefile(existing):
            require_published_accuracy(path, path, test_set, device)
    else:
        require_writable(path.parent)
        url = f"{mirror.rstrip('/')}/{path.name}" if mirror else URL
        download(url, path, lambda file: require_published_accuracy(file, url, test_set, device))
    return path
