"""What a run has found so far."""

from dataclasses import dataclass, field

import torch
from torch import Tensor

from dtape_cli.limits import require_memory

NO_PREDICTION = -1


@dataclass
class Outcome:
    """Its tensors are indexed by segment, then by row in the input's own order. Version 1 lacks the last five."""

    predictions: Tensor  # NO_PREDICTION for a picture that was passed over
    confidences: Tensor
    block: int = 0  # the block and the batch that come next
    batch: int = 0
    seconds: float = 0.0
    batches: dict[str, list[float | None]] = field(default_factory=dict)  # a column a measure
    parts: dict[str, int] = field(default_factory=dict)  # the images that each of the method's parts served
    seen: str | None = None  # a digest of the images so far
    frozen: Tensor | None = None  # the frozen model's predictions, as far as they were wanted
    runners_up: Tensor | None = None  # the next classes, along a third dimension
    their_confidences: Tensor | None = None
    losses: Tensor | None = None  # the negative log-likelihood of each label

    @classmethod
    def blank(cls, segments: int, count: int, top_k: int) -> "Outcome":
        require_memory(4 * segments * count * (2 * top_k + 2), "Keeping the predictions", "Lower `limit` or `rounds`.")
        classes = torch.full((segments, count), NO_PREDICTION, dtype=torch.int32)
        runners_up = torch.zeros(segments, count, top_k - 1, dtype=torch.int32)
        further = {"frozen": classes.clone(), "runners_up": runners_up, "their_confidences": runners_up.float()}
        further["losses"] = torch.zeros(segments, count)
        return cls(classes, torch.zeros(segments, count), **further)  # type: ignore[arg-type]

    def note_predictions(self, places: Tensor, probabilities: Tensor) -> Tensor:
        """Returns the predictions."""
        confidences, predictions = probabilities.max(1)
        self.predictions.view(-1)[places] = predictions.int()
        self.confidences.view(-1)[places] = confidences
        if self.runners_up is not None and self.their_confidences is not None and self.runners_up.numel():
            others = probabilities.scatter(1, predictions[:, None], -1).topk(self.runners_up.shape[2])
            self.runners_up.flatten(0, 1)[places] = others.indices.int()
            self.their_confidences.flatten(0, 1)[places] = others.values
        return predictions

    def note_losses(self, places: Tensor, probabilities: Tensor, labels: Tensor) -> None:
        if self.losses is not None:
            likelihoods = probabilities.gather(1, labels[:, None]).squeeze(1)
            self.losses.view(-1)[places] = -likelihoods.clamp_min(torch.finfo().tiny).log()

    def note_batch(self, **measures: float | None) -> None:
        for name, value in measures.items():
            self.batches.setdefault(name, []).append(None if value is None else round(value, 3))
