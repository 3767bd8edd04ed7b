"""One run: a method on a stream, from its projections to its record."""

from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from functools import cached_property
from statistics import fmean

from dtape_cli.cache.projector import Projector
from dtape_cli.classifiers.loading import LoadedClassifier
from dtape_cli.classifiers.weights import serialise_weights
from dtape_cli.datasets.base import Dataset, Shift
from dtape_cli.datasets.pixels import Pixels, Rows
from dtape_cli.devices import describe_device
from dtape_cli.diffusion.settings import Sampler
from dtape_cli.errors import UserError
from dtape_cli.experiment.gallery import collect_gallery, write_gallery
from dtape_cli.experiment.learner import Learner
from dtape_cli.experiment.loop import Loop, Outcome
from dtape_cli.experiment.predictions import write_predictions
from dtape_cli.experiment.provenance import describe_inputs
from dtape_cli.experiment.records import Record, find_record, record_name, write_record
from dtape_cli.experiment.saving import choose_saved_model
from dtape_cli.experiment.streams import Stream
from dtape_cli.files import Output, require_writable
from dtape_cli.methods.registry import MethodChoice
from dtape_cli.workspace import Workspace


@dataclass
class Run:
    workspace: Workspace
    dataset: Dataset
    labels: Rows | None  # of the dataset's rows
    class_names: dict[int, str]
    stream: Stream
    classifier: LoadedClassifier
    method: MethodChoice
    samplers: Sequence[Sampler]
    projector: Projector
    bf16: bool
    keeps_gallery: bool

    def __post_init__(self) -> None:
        if self.stream.setting == "correlated" and self.labels is None:
            raise UserError("The correlated setting sorts images by class, so it needs labels. Choose another.")

    def image_sets(self) -> Iterator[Pixels]:
        return self.dataset.sets(self.stream.shifts)

    @cached_property
    def recipe(self) -> Record:
        """All that the result depends on. It is known once the projections are cached."""
        stream, source = self.stream, self.dataset.source
        digest, projection = describe_inputs(self.image_sets(), self.labels, self.samplers, self.projector)
        return {
            "kind": "run",
            "seed": stream.seed,
            "stream": {
                "data": source.name,
                "digest": digest,
                "official": source.is_official_cifar10c,
                "setting": stream.setting,
                "shifts": [list(shift) for shift in stream.shifts],
                "count": len(self.dataset.rows),
                "order": stream.order,
                "shuffled": stream.shuffled,
                "batch_size": stream.batch_size,
                "rounds": stream.rounds,
            },
            "classifier": self.classifier.describe(),
            "method": self.method.describe(self.classifier.model) | {"precision": "bf16" if self.bf16 else "fp32"},
            "projection": projection,
        }

    def stored_record(self) -> Record | None:
        if self.samplers and any(self.projector.count_missing(self.samplers, self.image_sets)[1].values()):
            return None
        return find_record(self.workspace.runs, self.recipe)

    def _load(self, shift: Shift) -> list[Pixels]:
        pixels = self.dataset.pixels(shift)
        return [pixels, *(self.projector.read(sampler, pixels) for sampler in self.samplers)]

    def execute(self, predictions: Output | None = None, save_model: Output | None = None) -> Record:
        require_writable(self.workspace.runs)
        stream, is_sorted = self.stream, self.stream.setting == "correlated"
        learner = Learner(self.classifier.model, self.method, stream.batch_size, stream.seed, self.bf16, is_sorted)
        if self.samplers:
            self.projector.ensure(self.samplers, self.image_sets)
        checkpoint = self.workspace.checkpoints / f"{record_name(self.recipe)}.ckpt"
        outcome = Loop(learner, stream, self._load, len(self.dataset.rows), self.labels, checkpoint).run()

        result = self._summarise(outcome, learner)
        writing_model: AbstractContextManager[None] = nullcontext()
        if save_model:
            saved = choose_saved_model(self.classifier.model, learner, self.dataset, stream, outcome, self.labels)
            result["saved_model"] = saved.describe()
            content = serialise_weights(saved.model.net, self.classifier.preprocessing.in_full())
            writing_model = save_model.claimed(content, self.workspace.checkpoints)
        record = self.recipe | {"result": result, "batches": outcome.batches}
        if self.samplers and self.keeps_gallery:
            gallery = collect_gallery(self.dataset, stream.shifts, self.samplers[0], self.projector)
            record["gallery"] = write_gallery(self.workspace.runs, record, gallery)
        path = write_record(self.workspace.runs, record, describe_device(learner.device))
        with writing_model:
            if predictions:
                write_predictions(predictions, self.dataset, stream, outcome, self.class_names)
        checkpoint.unlink(missing_ok=True)
        return record | {"path": str(path)}

    def _summarise(self, outcome: Outcome, learner: Learner) -> Record:
        segments: list[Record] = [
            {
                **segment.shift._asdict(),
                "round": segment.round,
                "count": len(predicted),
                "error": None if self.labels is None else 100 * int((predicted != self.labels).sum()) / len(predicted),
            }
            for segment, predicted in zip(self.stream.segments, outcome.predictions.numpy(), strict=True)
        ]

        def mean(some: list[Record]) -> float | None:
            return None if self.labels is None else fmean(segment["error"] for segment in some)

        result = {"method": self.method.name, "setting": self.stream.setting, "mean_error": mean(segments)}
        if self.stream.setting == "gradual":
            result["mean_error_at_5"] = mean([segment for segment in segments if segment["severity"] == 5])
        watched = learner.health
        health = {"agreement": watched.agreement, "spread": watched.spread, "collapsed": watched.collapsed}
        return result | {
            "seconds": outcome.seconds,
            "segments": segments,
            "health": health if learner.method.adapts else None,
            "parts": {part: 100 * count / outcome.predictions.numel() for part, count in outcome.parts.items()},
        }
