"""The one predict-then-update loop. Labels only order a class-sorted stream; they never reach a method."""

import hashlib
import time
from collections import Counter
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from dtape_cli.adapter.adapter import Adapter
from dtape_cli.adapter.lazy_views import LazyViews
from dtape_cli.checkpoints import Format
from dtape_cli.datasets.dataset import UNREADABLE
from dtape_cli.datasets.pixels import Keys, Pixels, Rows
from dtape_cli.datasets.prefetching import prefetched
from dtape_cli.devices import to_tensor
from dtape_cli.diffusion.settings import Sampler
from dtape_cli.errors import UserError
from dtape_cli.experiment.outcome import NO_PREDICTION, Outcome
from dtape_cli.experiment.reader import Batch, Reader
from dtape_cli.interruption import deferred_interrupts, save_interval
from dtape_cli.methods.state import unstorable
from dtape_cli.progress import Progress, log

CHECKPOINT = Format("checkpoint", 2)
QUICK_SAVE_SECONDS = 0.5  # a checkpoint that takes longer is written that much less often


def _chained(seen: str | None, keys: Keys) -> str:
    return hashlib.sha256((seen or "").encode() + keys.tobytes()).hexdigest()


@dataclass
class Loop:
    adapter: Adapter
    reader: Reader
    checkpoint: Path
    origin: str | None = None  # names the state that the adapter started from
    compares: bool = False  # whether the frozen model sees every image too
    top_k: int = 1

    def __post_init__(self) -> None:
        self.outcome = Outcome.blank(len(self.reader.stream.segments), len(self.reader.dataset), self.top_k)
        self._saved_at = time.monotonic()
        self._interval = save_interval()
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
        self.outcome, self.origin = outcome, saved.get("origin")
        outcome.seen = seen
        if "learner" in saved:
            self.adapter.load_state(saved["learner"])
            log.info(f"Resuming after batch {len(outcome.batches.get('count', ()))}, from {self.checkpoint}.")
        else:
            log.info("The state has just learned from these very images, so this gives that run's result again.")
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
        if self.compares:
            self._compare_the_rest()
        return outcome

    def _play(self, chunk: list[Batch], pixels: Pixels, keys: Keys, progress: Progress) -> None:
        recipe = self.adapter.recipe
        projections, is_readable = recipe.projections, keys != UNREADABLE
        stored = {one: np.empty_like(pixels) for one in recipe.samplers if projections.is_stored(one)}
        for sampler, images in stored.items():
            images[is_readable] = projections.of(sampler, pixels[is_readable], keys[is_readable])
        start = 0
        for batch in chunk:
            whole = np.arange(start, start + len(batch.places))
            rows, start = whole[is_readable[whole]], start + len(whole)
            views = LazyViews(partial(self._view, one, stored.get(one), pixels, keys, rows) for one in recipe.samplers)
            with deferred_interrupts():
                self._has_unsaved_steps = False  # a step that is cut short leaves nothing worth saving
                self._step(batch._replace(places=batch.places[is_readable[whole]]), pixels[rows], views)
                self._move_on(batch, keys[whole])
            progress.advance(len(whole))
            if time.monotonic() - self._saved_at >= self._interval:
                self.save()

    def _view(self, sampler: Sampler, stored: Pixels | None, pixels: Pixels, keys: Keys, rows: Rows) -> Tensor:
        """Those that are not stored are made a batch at a time, so that they round alike wherever a run resumes."""
        projections = self.adapter.recipe.projections
        images = projections.of(sampler, pixels[rows], keys[rows]) if stored is None else stored[rows]
        return to_tensor(images, self.adapter.device)

    def _move_on(self, batch: Batch, keys: Keys) -> None:
        outcome = self.outcome
        outcome.seen = _chained(outcome.seen, keys)
        outcome.block, outcome.batch = (batch.block + 1, 0) if batch.is_last else (batch.block, batch.number + 1)
        self._has_unsaved_steps = True

    def _step(self, batch: Batch, pixels: Pixels, views: LazyViews) -> None:
        adapter, outcome, labels = self.adapter, self.outcome, self.reader.labels
        block = self.reader.stream.blocks[batch.block]
        if block.resets and batch.number == 0:
            health = adapter.health  # it is the whole run's
            adapter.reset()
            adapter.health = health
        if not len(batch.places):
            return
        started, projecting = time.perf_counter(), adapter.recipe.projections.seconds
        x = to_tensor(pixels, adapter.device)
        probabilities = adapter.step(x, views).float().softmax(1).cpu()
        outcome.seconds += time.perf_counter() - started - (adapter.recipe.projections.seconds - projecting)

        places = torch.from_numpy(batch.places)
        predictions = outcome.note_predictions(places, probabilities)
        if self.compares and outcome.frozen is not None:
            outcome.frozen.view(-1)[batch.places] = torch.tensor(adapter.frozen_predictions(x), dtype=torch.int32)
        outcome.parts = dict(Counter(outcome.parts) + Counter(adapter.parts))
        wrong = None
        if labels is not None:
            answers = torch.from_numpy(labels[batch.places % len(labels)]).long()
            outcome.note_losses(places, probabilities, answers)
            wrong = (predictions != answers).numpy()
        outcome.note_batch(
            segment=block.segments.start,
            count=len(batch.places),
            error=None if wrong is None else 100 * float(wrong.mean()),
            agreement=adapter.health.agreement if adapter.method.adapts else None,
            spread=adapter.health.spread if adapter.method.adapts else None,
        )

    def _compare_the_rest(self) -> None:
        """A checkpoint may come from a run that had no need of the frozen model's predictions."""
        outcome, classifier = self.outcome, self.adapter.recipe.classifier
        if outcome.frozen is None:
            outcome.frozen = torch.full_like(outcome.predictions, NO_PREDICTION)
        is_lacking = (outcome.frozen == NO_PREDICTION) & (outcome.predictions != NO_PREDICTION)
        for places in self.reader.dataset.chunks(np.flatnonzero(is_lacking.numpy())):
            x = to_tensor(self.reader.pixels(places), self.adapter.device)
            outcome.frozen.view(-1)[places] = classifier(x).argmax(1).int().cpu()

    def leave_receipt(self) -> None:
        """Once a state file holds the learner. No one can tell whether a killed run got that far, so it is rerun."""
        CHECKPOINT.write(self.checkpoint, {"outcome": vars(self.outcome), "origin": self.origin})

    def save(self) -> None:
        self._has_unsaved_steps = False
        if not unstorable(self.adapter.method):
            content = {"learner": self.adapter.state(), "outcome": vars(self.outcome), "origin": self.origin}
            started = time.monotonic()
            with deferred_interrupts():
                self.adapter.recipe.projections.flush()
                self.reader.dataset.save_keys()
                CHECKPOINT.write(self.checkpoint, content)
            self._saved_at = time.monotonic()
            self._interval = save_interval() * max(1.0, (self._saved_at - started) / QUICK_SAVE_SECONDS)
        elif self._saved_at < float("inf"):
            log.warning("This method keeps state that a checkpoint cannot hold, so a rerun starts from the beginning.")
            self._saved_at = float("inf")
