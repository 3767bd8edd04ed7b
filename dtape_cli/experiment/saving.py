"""The model that --save-model writes: the method's own choice, unless that is worse than the source."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace

import numpy as np
import torch

from dtape_cli.classifiers.classifier import Classifier
from dtape_cli.datasets.base import Dataset
from dtape_cli.datasets.pixels import Pixels, Rows
from dtape_cli.devices import to_tensor
from dtape_cli.experiment.learner import Learner
from dtape_cli.experiment.loop import Outcome
from dtape_cli.experiment.streams import Stream, default_batch_size
from dtape_cli.methods.registry import choose_method

IMAGES_FOR_STATISTICS, IMAGES_FOR_JUDGING = 2000, 10_000


@dataclass
class SavedModel:
    model: Classifier
    is_source: bool
    agreement: float  # with the run's predictions, in percent
    reason: str | None = None  # why the method's own choice was passed over

    def describe(self) -> dict[str, object]:
        return {
            "weights": "source" if self.is_source else "adapted",
            "agreement": self.agreement,
            "reason": self.reason,
        }


def _batches(pixels: Pixels, device: torch.device) -> Iterator[torch.Tensor]:
    count = -(-len(pixels) // default_batch_size(pixels.shape[1]))
    return (to_tensor(batch, device) for batch in np.array_split(pixels, count))


def _latest_images(dataset: Dataset, stream: Stream) -> Pixels:
    """Of the last segment, or of the whole mixture in the mixed setting."""
    rng, numbers = np.random.default_rng(0), stream.blocks[-1].segments
    rows = rng.permutation(len(dataset.rows))[: -(-IMAGES_FOR_STATISTICS // len(numbers))]
    return rng.permutation(np.concatenate([dataset.pixels(stream.segments[n].shift)[rows] for n in numbers]))


def _is_unchanged(model: Classifier, source: Classifier) -> bool:
    ours, theirs = ([*one.parameters(), *one.buffers()] for one in (model, source))
    return len(ours) == len(theirs) and all(map(torch.equal, ours, theirs))


@torch.no_grad()
def choose_saved_model(
    source: Classifier, learner: Learner, dataset: Dataset, stream: Stream, outcome: Outcome, labels: Rows | None
) -> SavedModel:
    """Labels judge, where there are any. Otherwise the default method does, since it does no harm."""
    device = learner.device
    adapted = learner.method.export(_batches(_latest_images(dataset, stream), device))
    adapted.use_bf16 = False
    numbers = list({segment.shift: number for number, segment in enumerate(stream.segments)}.values())
    rows = np.random.default_rng(0).permutation(len(dataset.rows))[: -(-IMAGES_FOR_JUDGING // len(numbers))]

    def predict(classify: Callable[[torch.Tensor], torch.Tensor]) -> Rows:
        segments = (dataset.pixels(stream.segments[number].shift)[rows] for number in numbers)
        return np.stack([np.concatenate([classify(x).argmax(1).cpu() for x in _batches(s, device)]) for s in segments])

    of_run = outcome.predictions[numbers][:, rows].numpy()
    of_source = predict(source)
    unadapted = SavedModel(source, True, 100 * float((of_source == of_run).mean()))
    if _is_unchanged(adapted, source):
        return unadapted
    if learner.health.collapsed:
        return replace(unadapted, reason="the run collapsed")

    of_adapted = predict(adapted)
    if labels is not None:
        truth, judge = labels[rows], "the labels"
    elif learner.method.guards_itself:
        truth, judge = of_run, "the run's own predictions"
    else:
        referee = Learner(source, choose_method("plus-direct", {"lr": 0}), None, 0, bf16=False)
        truth, judge = predict(lambda x: referee(x, [])), "the predictions of plus-direct"
    if (of_adapted == truth).sum() < (of_source == truth).sum():
        return replace(unadapted, reason=f"by {judge}, the adapted model alone is worse")
    return SavedModel(adapted, False, 100 * float((of_adapted == of_run).mean()))
