"""The one predict-then-update loop. Labels only order a class-sorted stream; they never reach a method."""

import hashlib
import time
from collections import Counter
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from dtape_cli.adapter.adapter import Adapter
from dtape_cli.checkpoints import Format
from dtape_cli.datasets.pixels import Keys, Pixels
from dtape_cli.datasets.prefetching import prefetched
from dtape_cli.devices import to_tensor
from dtape_cli.errors import UserError
from dtape_cli.experiment.reader import Batch, Reader
from dtape_cli.interruption import deferred_interrupts, save_interval
from dtape_cli.limits import require_memory
from dtape_cli.methods.state import unstorable
from dtape_cli.progress import Progress, log

CHECKPOINT = Format("checkpoint", 2)


@dataclass
class Outcome:
    """What a run has found so far. Predictions are indexed by segment, then by row in the input's own order."""

    predictions: Tensor
    confidences: Tensor
    block: int = 0  # the block and the batch that come next
    batch: int = 0
    seconds: float = 0.0
    batches: dict[str, list[float | None]] = field(default_factory=dict)  # a column a measure
    parts: dict[str, int] = field(default_factory=dict)  # the images that each of the method's parts served
    seen: str | None = None  # a digest of the images so far, which version 1 did not keep

    def note_batch(self, **measures: float | None) -> None:
        for name, value in measures.items():
            self.batches.setdefault(name, []).append(None if value is None else round(value, 3))


def _chained(seen: str | None, keys: Keys) -> str:
    return hashlib.sha256((seen or "").encode() + keys.tobytes()).hexdigest()


class Loop:
    def __init__(self, adapter: Adapter, reader: Reader, checkpoint: Path, origin: str | None = None) -> None:
        """`origin` names the state that the adapter started from."""
        self.adapter, self.reader, self.checkpoint, self.origin = adapter, reader, checkpoint, origin
        shape = (len(reader.stream.segments), len(reader.dataset))
        require_memory(8 * shape[0] * shape[1], "Keeping the predictions", "Use `limit`, or fewer `rounds`.")
        self.outcome = Outcome(torch.zeros(shape, dtype=torch.int32), torch.zeros(shape))
        self._saved_at = time.monotonic()
        self._has_unsaved_steps = False

    def resume(self, saved: dict[str, Any]) -> bool:
        """Only if the images up to there are still the same. Those that are yet to come do not matter."""
        outcome, seen = Outcome(**saved["outcome"]), None
        for batch in self.reader.batches():
            if (batch.block, batch.number) >= (outcome.block, outcome.batch):
                break
            seen = _chained(seen, self.reader.keys(batch.places))
        if outcome.seen not in (None, seen):
            log.info(f"The images have changed since {self.checkpoint}, so the run starts from its beginning.")
            return False
        self.adapter.load_state(saved["learner"])
        self.outcome, self.origin = outcome, saved.get("origin")
        outcome.seen = seen
        log.info(f"Resuming after batch {len(outcome.batches.get('count', ()))}, from {self.checkpoint}.")
        return True

    def run(self) -> Outcome:
        outcome, projections = self.outcome, self.adapter.recipe.projections
        done = int(sum(filter(None, outcome.batches.get("count", ()))))
        reading = prefetched(self.reader.read, self.reader.chunks((outcome.block, outcome.batch)))
        try:
            with projections, Progress("Adapting", outcome.predictions.numel(), done) as progress, reading as chunks:
                if any(map(projections.is_stored, self.adapter.recipe.samplers)):
                    projections.on_projected = lambda: progress.advance(0, f"{projections.projected:,} projected")
                for chunk, (pixels, keys) in chunks:
                    self._play(chunk, pixels, keys, progress)
        except (KeyboardInterrupt, UserError):
            if self._has_unsaved_steps:
                self.save()
            raise
        finally:
            projections.on_projected = lambda: None
        return outcome

    def _play(self, chunk: list[Batch], pixels: Pixels, keys: Keys, progress: Progress) -> None:
        adapter, recipe = self.adapter, self.adapter.recipe
        projections = recipe.projections
        stored = {one: projections.of(one, pixels, keys) for one in recipe.samplers if projections.is_stored(one)}
        start = 0
        for batch in chunk:
            rows = slice(start, start + len(batch.places))
            start = rows.stop
            # The others are made a batch at a time, so that they round alike wherever a run resumes.
            views = [
                stored[one][rows] if one in stored else projections.of(one, pixels[rows], keys[rows])
                for one in recipe.samplers
            ]
            with deferred_interrupts():
                self._has_unsaved_steps = False  # a step that is cut short leaves nothing worth saving
                self._step(batch, [pixels[rows], *views], keys[rows])
                self._has_unsaved_steps = True
            progress.advance(len(batch.places), str(adapter.health) if adapter.method.adapts else "")
            if time.monotonic() - self._saved_at >= save_interval():
                self.save()

    def _step(self, batch: Batch, inputs: list[Pixels], keys: Keys) -> None:
        adapter, outcome, labels = self.adapter, self.outcome, self.reader.labels
        block = self.reader.stream.blocks[batch.block]
        if block.resets and batch.number == 0:
            health = adapter.health  # it is the whole run's
            adapter.reset()
            adapter.health = health
        started = time.perf_counter()
        x, *views = (to_tensor(pixels, adapter.device) for pixels in inputs)
        probabilities = adapter.step(x, views).float().softmax(1)
        confidences, predictions = (found.cpu() for found in probabilities.max(1))
        outcome.seconds += time.perf_counter() - started

        outcome.parts = dict(Counter(outcome.parts) + Counter(adapter.parts))
        outcome.predictions.view(-1)[batch.places] = predictions.int()
        outcome.confidences.view(-1)[batch.places] = confidences
        wrong = None if labels is None else predictions.numpy() != labels[batch.places % len(labels)]
        outcome.note_batch(
            segment=block.segments.start,
            count=len(batch.places),
            error=None if wrong is None else 100 * float(wrong.mean()),
            agreement=adapter.health.agreement if adapter.method.adapts else None,
            spread=adapter.health.spread if adapter.method.adapts else None,
        )
        outcome.seen = _chained(outcome.seen, keys)
        outcome.block, outcome.batch = (batch.block + 1, 0) if batch.is_last else (batch.block, batch.number + 1)

    def save(self) -> None:
        self._has_unsaved_steps = False
        if not unstorable(self.adapter.method):
            content = {"learner": self.adapter.state(), "outcome": vars(self.outcome), "origin": self.origin}
            with deferred_interrupts():
                self.adapter.recipe.projections.flush()
                self.reader.dataset.save_keys()
                CHECKPOINT.write(self.checkpoint, content)
            self._saved_at = time.monotonic()
        elif self._saved_at < float("inf"):
            log.warning("This method keeps state that a checkpoint cannot hold, so a rerun starts from the beginning.")
            self._saved_at = float("inf")
