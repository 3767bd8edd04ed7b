"""The one predict-then-update loop. Labels only order a class-sorted stream; they never reach a method."""

import random
import time
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from dtape_cli.datasets.base import Shift
from dtape_cli.datasets.pixels import Pixels, Rows
from dtape_cli.devices import to_tensor
from dtape_cli.experiment.checkpoints import read_checkpoint, write_checkpoint
from dtape_cli.experiment.learner import Learner
from dtape_cli.experiment.streams import Block, Stream
from dtape_cli.interruption import deferred_interrupts, save_interval
from dtape_cli.limits import require_memory
from dtape_cli.progress import Progress, log

Load = Callable[[Shift], list[Pixels]]  # a segment's images, then each of their projections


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

    def note_batch(self, **measures: float | None) -> None:
        for name, value in measures.items():
            self.batches.setdefault(name, []).append(None if value is None else round(value, 3))


@dataclass
class Loop:
    learner: Learner
    stream: Stream
    load: Load
    count: int  # images a segment
    labels: Rows | None
    checkpoint: Path

    def run(self) -> Outcome:
        shape = (len(self.stream.segments), self.count)
        require_memory(8 * shape[0] * shape[1], "Keeping the predictions", "Use --limit, or fewer --rounds.")
        self.outcome = Outcome(torch.zeros(shape, dtype=torch.int32), torch.zeros(shape))
        if saved := read_checkpoint(self.checkpoint, self.learner.device):
            self.learner.restore(saved["learner"])
            self.outcome = found = Outcome(**saved["outcome"])
            found.predictions, found.confidences = found.predictions.cpu(), found.confidences.cpu()
            log.info(f"Resuming after batch {len(self.outcome.batches.get('count', ()))}, from {self.checkpoint}.")
        self._saved_at = time.monotonic()

        done = int(sum(filter(None, self.outcome.batches.get("count", ()))))
        with Progress("Adapting", shape[0] * shape[1], done) as progress:
            for block in self.stream.blocks[self.outcome.block :]:
                self._play(block, progress)
        return self.outcome

    def _inputs(self, block: Block) -> list[Pixels]:
        first, *others = (self.stream.segments[number].shift for number in block.segments)
        parts = self.load(first)
        if not others:
            return parts
        require_memory(len(block.segments) * sum(part.nbytes for part in parts), "The mixed setting")
        whole = [np.resize(part, (len(block.segments) * self.count, *part.shape[1:])) for part in parts]
        for number, shift in enumerate(others, 1):
            for target, part in zip(whole, self.load(shift), strict=True):
                target[number * self.count : (number + 1) * self.count] = part
        return whole

    def _play(self, block: Block, progress: Progress) -> None:
        outcome, batches = self.outcome, self.stream.batches(block, self.count, self.labels)
        with deferred_interrupts() as interrupts:  # a step that is cut short leaves no state worth saving
            inputs = self._inputs(block)
            if block.resets and outcome.batch == 0:
                self.learner.reset()
            for positions in batches[outcome.batch :]:
                self._step(block, positions, inputs)
                outcome.batch += 1
                if outcome.batch == len(batches):
                    outcome.block, outcome.batch = outcome.block + 1, 0
                progress.advance(len(positions), str(self.learner.health) if self.learner.method.adapts else "")
                if interrupts or time.monotonic() - self._saved_at >= save_interval():
                    self._save()
                if interrupts:
                    return

    def _step(self, block: Block, positions: Rows, inputs: list[Pixels]) -> None:
        learner, started = self.learner, time.perf_counter()
        random.seed(learner.step_seed())  # for users' methods; the built-in ones draw from torch
        np.random.seed(learner.step_seed())
        x, *views = (to_tensor(pixels[positions], learner.device) for pixels in inputs)
        confidences, predictions = (found.cpu() for found in learner(x, views).float().softmax(1).max(1))
        self.outcome.parts = dict(Counter(self.outcome.parts) + Counter(learner.method.parts_in_use))
        self.outcome.seconds += time.perf_counter() - started

        places = torch.from_numpy(positions + block.segments.start * self.count)
        self.outcome.predictions.view(-1)[places] = predictions.int()
        self.outcome.confidences.view(-1)[places] = confidences
        wrong = None if self.labels is None else predictions.numpy() != self.labels[positions % self.count]
        self.outcome.note_batch(
            segment=block.segments.start,
            count=len(positions),
            error=None if wrong is None else 100 * float(wrong.mean()),
            agreement=learner.health.agreement if learner.method.adapts else None,
            spread=learner.health.spread if learner.method.adapts else None,
        )

    def _save(self) -> None:
        if (state := self.learner.state()) is None:
            log.warning("This method keeps state that a checkpoint cannot hold, so a rerun starts from the beginning.")
            self._saved_at = float("inf")
        else:
            write_checkpoint(self.checkpoint, {"learner": state, "outcome": vars(self.outcome)})
            self._saved_at = time.monotonic()
