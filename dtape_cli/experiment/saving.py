"""The model that a run saves: the method's own choice, unless that is worse than the source."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import partial

import numpy as np
import torch

from dtape_cli.adapter.adapter import Adapter
from dtape_cli.adapter.recipe import Recipe
from dtape_cli.classifiers.classifier import Classifier
from dtape_cli.datasets.dataset import Dataset
from dtape_cli.datasets.pixels import Rows
from dtape_cli.devices import to_tensor
from dtape_cli.experiment.outcome import NO_PREDICTION, Outcome
from dtape_cli.experiment.reader import Reader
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


def _batches(dataset: Dataset, stream: Stream, places: Rows, device: torch.device) -> Iterator[torch.Tensor]:
    reader = Reader(dataset, stream, None)
    count = -(-len(places) // default_batch_size(dataset.size, is_benchmark=False))
    return (to_tensor(reader.pixels(some), device) for some in np.array_split(places, count))


def _some_positions(outcome: Outcome, count: int, rng: np.random.Generator) -> Rows:
    """Of pictures that were not passed over."""
    positions = rng.permutation(outcome.predictions.shape[1])
    return np.asarray(positions[outcome.predictions[0].numpy()[positions] != NO_PREDICTION][:count])


def _latest_places(dataset: Dataset, stream: Stream, outcome: Outcome) -> Rows:
    """In the last segment, or in the whole mixture in the mixed setting."""
    rng, numbers = np.random.default_rng(0), stream.blocks[-1].segments
    positions = _some_positions(outcome, -(-IMAGES_FOR_STATISTICS // len(numbers)), rng)
    return rng.permutation(np.concatenate([number * len(dataset) + positions for number in numbers]))


def _is_unchanged(model: Classifier, source: Classifier) -> bool:
    ours, theirs = ([*one.parameters(), *one.buffers()] for one in (model, source))
    return len(ours) == len(theirs) and all(map(torch.equal, ours, theirs))


def _referee(adapter: Adapter) -> Adapter:
    method = choose_method("plus-direct", {"lr": 0})
    return Adapter.of(Recipe(adapter.recipe.classifier, method, (), adapter.recipe.projections, None, 0, "fp32"))


@torch.no_grad()
def choose_saved_model(
    adapter: Adapter, dataset: Dataset, stream: Stream, outcome: Outcome, labels: Rows | None
) -> SavedModel:
    """Labels judge, where there are any. Otherwise the default method does, since it does no harm."""
    source, device = adapter.recipe.classifier, adapter.device
    adapted = adapter.method.export(_batches(dataset, stream, _latest_places(dataset, stream, outcome), device))
    adapted.use_bf16 = False
    models: dict[str, Callable[[torch.Tensor], torch.Tensor]] = {"source": source}
    is_changed = not _is_unchanged(adapted, source)
    if is_changed and not adapter.health.collapsed:
        models["adapted"] = adapted
        if labels is None and not adapter.method.guards_itself:
            models["referee"] = partial(_referee(adapter).step, views=[])

    numbers = list({segment.shift: number for number, segment in enumerate(stream.segments)}.values())
    positions = _some_positions(outcome, -(-IMAGES_FOR_JUDGING // len(numbers)), np.random.default_rng(0))
    found: dict[str, list[int]] = {name: [] for name in models}
    for number in numbers:
        for x in _batches(dataset, stream, number * len(dataset) + positions, device):
            for name, model in models.items():
                found[name] += model(x).argmax(1).tolist()
    predicted = {name: np.reshape(classes, (len(numbers), -1)) for name, classes in found.items()}
    of_run = outcome.predictions[numbers][:, positions].numpy()

    unadapted = SavedModel(source, True, 100 * float((predicted["source"] == of_run).mean()))
    if "adapted" not in predicted:
        return replace(unadapted, reason="the run collapsed" if is_changed else None)
    if labels is not None:
        truth, judge = labels[positions], "the labels"
    elif "referee" in predicted:
        truth, judge = predicted["referee"], "the predictions of plus-direct"
    else:
        truth, judge = of_run, "the run's own predictions"
    if (predicted["adapted"] == truth).sum() < (predicted["source"] == truth).sum():
        return replace(unadapted, reason=f"by {judge}, the adapted model alone is worse")
    return SavedModel(adapted, False, 100 * float((predicted["adapted"] == of_run).mean()))
