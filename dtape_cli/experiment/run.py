"""One run: a method on a stream, from its projections to its record."""

import hashlib
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass, replace
from pathlib import Path
from statistics import fmean
from typing import Any

from dtape_cli.adapter.adapter import Adapter
from dtape_cli.adapter.recipe import Recipe
from dtape_cli.cache.planning import Plan
from dtape_cli.classifiers.loading import LoadedClassifier
from dtape_cli.classifiers.weights import serialise_weights
from dtape_cli.datasets.classes import Classes
from dtape_cli.datasets.dataset import Dataset
from dtape_cli.datasets.pixels import Rows, image_keys
from dtape_cli.devices import describe_device
from dtape_cli.errors import UserError
from dtape_cli.experiment.carrying import CarriedState
from dtape_cli.experiment.gallery import collect_gallery, write_gallery
from dtape_cli.experiment.loop import CHECKPOINT, Loop, Outcome
from dtape_cli.experiment.predictions import predictions_csv
from dtape_cli.experiment.provenance import data_digest, describe_projection, precisions_used
from dtape_cli.experiment.reader import Reader
from dtape_cli.experiment.records import Record, find_record, record_name, write_record
from dtape_cli.experiment.saving import choose_saved_model
from dtape_cli.experiment.streams import Stream
from dtape_cli.files import Output, require_writable
from dtape_cli.workspace import Workspace


@dataclass
class Run:
    workspace: Workspace
    dataset: Dataset
    classes: Classes
    stream: Stream
    classifier: LoadedClassifier
    recipe: Recipe
    keeps_gallery: bool
    confirm_long_job: Callable[[], None] = lambda: None

    def __post_init__(self) -> None:
        self.labels: Rows | None = None if self.classes.labels is None else self.classes.labels[self.dataset.rows]
        if self.stream.setting == "correlated" and self.labels is None:
            raise UserError("The correlated setting sorts images by class, so it needs labels. Choose another.")

    @property
    def plan(self) -> Plan:
        """Of the projections that must be in the cache. Cheap ones are made as they are needed."""
        projections = self.recipe.projections
        stored = [one for one in self.recipe.samplers if projections.is_stored(one) or not projections.may_project]
        return Plan(projections, self.dataset, self.stream.shifts, stored)

    def _describe(self, digest: str, precision: str | None, origin: str | None = None) -> Record:
        stream, source = self.stream, self.dataset.source
        method = self.recipe.describe_method()
        if origin:
            method |= {"state": origin, "label": f"{method['label']}, continued"}
        return {
            "kind": "run",
            "seed": stream.seed,
            "stream": {
                "data": source.name,
                "digest": digest,
                "official": source.is_official_cifar10c,
                "setting": stream.setting,
                "shifts": [list(shift) for shift in stream.shifts],
                "count": len(self.dataset),
                "order": stream.order,
                "shuffled": stream.shuffled,
                "batch_size": stream.batch_size,
                "rounds": stream.rounds,
            },
            "classifier": self.classifier.describe(),
            "method": method,
            "projection": describe_projection(self.recipe.samplers, self.recipe.projections, precision),
        }

    def description(self, origin: str | None = None) -> Record:
        """All that the result depends on. That takes the key of every image."""
        dataset, shifts, recipe = self.dataset, self.stream.shifts, self.recipe
        precision = precisions_used(dataset, shifts, recipe.samplers, recipe.projections)
        return self._describe(data_digest(dataset, shifts, self.labels), precision, origin)

    def stored_record(self) -> Record | None:
        with self.dataset:
            if any(self.plan.missing().values()):
                return None
            return find_record(self.workspace.runs, self.description())

    def _checkpoint_path(self, has_state: bool) -> Path:
        """A few images name it, so that a run can start before it has read them all."""
        digest = hashlib.sha256(image_keys(self.dataset.sample(self.stream.shifts[0])).tobytes())
        digest.update(b"" if self.labels is None else self.labels.tobytes())
        origin = "any" if has_state else None
        name = record_name(self._describe(digest.hexdigest(), self.recipe.projections.projector.precision, origin))
        return self.workspace.checkpoints / f"{name}.ckpt"

    def _adopt_version_1(self, checkpoint: Path) -> None:
        """Those were named by all of the run's images."""
        alike = checkpoint.parent.glob(f"{checkpoint.stem.rpartition('-')[0]}-*.ckpt")
        if not checkpoint.exists() and any(CHECKPOINT.version_of(path) == 1 for path in alike):
            old = checkpoint.with_stem(record_name(self.description()))
            if old.exists():
                old.rename(checkpoint)

    def _loop(self, adapter: Adapter, state: CarriedState | None) -> Loop:
        """Ready to run, from a checkpoint if one fits."""
        checkpoint = self._checkpoint_path(state is not None)
        if state is None:
            self._adopt_version_1(checkpoint)
        origin = state.id if state else None
        played = state.lineage.segments if state and state.lineage else 0

        def loop_after(segments: int) -> Loop:
            stream = replace(self.stream, earlier_segments=segments)
            return Loop(adapter, Reader(self.dataset, stream, self.labels), checkpoint, origin)

        saved: dict[str, Any] | None = CHECKPOINT.read_if_sound(checkpoint)
        if saved and state and state.was_written_by(f"{checkpoint.stem} {saved['origin']}"):
            loop = loop_after(played - len(self.stream.segments))  # it stopped just before removing its checkpoint
        elif saved and saved.get("origin") == origin:
            loop = loop_after(played)
        else:
            return loop_after(played)
        return loop if loop.resume(saved) else loop_after(played)

    def execute(
        self, predictions: Output | None = None, save_model: Output | None = None, state: Path | None = None
    ) -> Record:
        require_writable(self.workspace.runs)
        adapter = Adapter.of(self.recipe)
        carried = CarriedState(state, adapter) if state else None
        adapter.health.classes_may_be_few = self.stream.setting == "correlated"
        with self.dataset:
            self.plan.announce(self.confirm_long_job)
            loop = self._loop(adapter, carried)
            outcome = loop.run()
            if carried:
                loop.save()
            record = self.description(loop.origin)
        record |= {"result": self._summarise(outcome, adapter), "batches": outcome.batches}
        outputs: list[tuple[Output, bytes]] = []
        if save_model:
            saved = choose_saved_model(adapter, self.dataset, self.stream, outcome, self.labels)
            record["result"]["saved_model"] = saved.describe()
            outputs.append((save_model, serialise_weights(saved.model.net, self.classifier.preprocessing.in_full())))
        if predictions:
            outputs.append((predictions, predictions_csv(self.dataset, self.stream, outcome, self.classes)))
        if self.recipe.samplers and self.keeps_gallery:
            gallery = collect_gallery(
                self.dataset, self.stream.shifts, self.recipe.samplers[0], self.recipe.projections
            )
            record["gallery"] = write_gallery(self.workspace.runs, record, gallery)
        path = write_record(self.workspace.runs, record, describe_device(adapter.device))
        with ExitStack() as unfinished:
            for output, content in outputs:
                unfinished.enter_context(output.claimed(content, self.workspace.checkpoints))
            if carried:
                segments = loop.reader.stream.earlier_segments + len(self.stream.segments)
                carried.write(segments, f"{loop.checkpoint.stem} {loop.origin}")
            loop.checkpoint.unlink(missing_ok=True)
        return record | {"path": str(path)}

    def _summarise(self, outcome: Outcome, adapter: Adapter) -> Record:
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

        result = {"method": self.recipe.method.name, "setting": self.stream.setting, "mean_error": mean(segments)}
        if self.stream.setting == "gradual":
            result["mean_error_at_5"] = mean([segment for segment in segments if segment["severity"] == 5])
        watched = adapter.health
        health = {"agreement": watched.agreement, "spread": watched.spread, "collapsed": watched.collapsed}
        return result | {
            "seconds": outcome.seconds,
            "segments": segments,
            "health": health if adapter.method.adapts else None,
            "parts": {part: 100 * count / outcome.predictions.numel() for part, count in outcome.parts.items()},
        }
