"""One run: a method on a stream, from its projections to its record."""

import hashlib
import math
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np

from dtape_cli.adapter.adapter import Adapter
from dtape_cli.adapter.recipe import Recipe
from dtape_cli.cache.export import export_pictures
from dtape_cli.cache.planning import Plan
from dtape_cli.classifiers.loading import LoadedClassifier
from dtape_cli.datasets.class_names import IMAGENET_CLASSES
from dtape_cli.datasets.classes import UNLABELLED, Classes
from dtape_cli.datasets.dataset import Dataset
from dtape_cli.datasets.pixels import Rows, image_keys
from dtape_cli.devices import describe_device
from dtape_cli.errors import UserError
from dtape_cli.experiment.carrying import CarriedState
from dtape_cli.experiment.gallery import collect_examples, collect_gallery, write_gallery
from dtape_cli.experiment.loop import CHECKPOINT, Loop
from dtape_cli.experiment.measures import mean_corruption_error, packed
from dtape_cli.experiment.outcome import Outcome
from dtape_cli.experiment.outputs import Outputs
from dtape_cli.experiment.predictions import predictions_csv, to_label_csv
from dtape_cli.experiment.provenance import data_digest, describe_projection, precisions_used
from dtape_cli.experiment.reader import Reader
from dtape_cli.experiment.records import Record, find_record, record_name, write_record
from dtape_cli.experiment.saving import choose_saved_model
from dtape_cli.experiment.streams import Stream
from dtape_cli.experiment.summary import measure_drift, summarise, wrong_pictures
from dtape_cli.experiment.verdict import Comparison, verdict
from dtape_cli.files import Output, require_writable, staged_folder
from dtape_cli.workspace import Workspace

PROBED_ONE_IN = 6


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
        self.any_labels = None if self.classes.labels is None else self.classes.labels[self.dataset.rows]
        is_labelled = self.any_labels is not None and UNLABELLED not in self.any_labels
        self.labels: Rows | None = self.any_labels if is_labelled else None  # only where every image has one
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
        return self._describe(data_digest(dataset, shifts, self.any_labels), precision, origin)

    def stored_record(self) -> Record | None:
        with self.dataset:
            if any(self.plan.missing().values()):
                return None
            return find_record(self.workspace.runs, self.description())

    def _checkpoint_path(self, outputs: Outputs) -> Path:
        """A few images name it, so that a run can start before it has read them all."""
        digest = hashlib.sha256(image_keys(self.dataset.sample(self.stream.shifts[0])).tobytes())
        digest.update(b"" if self.labels is None else self.labels.tobytes())
        digest.update(str(outputs.top_k).encode())
        origin = "any" if outputs.state else None
        name = record_name(self._describe(digest.hexdigest(), self.recipe.projections.projector.precision, origin))
        return self.workspace.checkpoints / f"{name}.ckpt"

    def _adopt_version_1(self, checkpoint: Path) -> None:
        """Those were named by all of the run's images."""
        alike = checkpoint.parent.glob(f"{checkpoint.stem.rpartition('-')[0]}-*.ckpt")
        if not checkpoint.exists() and any(CHECKPOINT.version_of(path) == 1 for path in alike):
            old = checkpoint.with_stem(record_name(self.description()))
            if old.exists():
                old.rename(checkpoint)

    def _loop(self, adapter: Adapter, state: CarriedState | None, outputs: Outputs) -> Loop:
        """Ready to run, from a checkpoint if one fits."""
        checkpoint = self._checkpoint_path(outputs)
        if state is None and outputs.top_k == 1:
            self._adopt_version_1(checkpoint)
        origin = state.id if state else None
        played = state.lineage.segments if state and state.lineage else 0

        def loop_after(segments: int) -> Loop:
            stream = replace(self.stream, earlier_segments=segments)
            compares = not self.dataset.source.corruptions or outputs.predictions is not None
            return Loop(adapter, Reader(self.dataset, stream, self.labels), checkpoint, origin, compares, outputs.top_k)

        saved: dict[str, Any] | None = CHECKPOINT.read_if_sound(checkpoint)
        if saved and state and state.was_written_by(f"{checkpoint.stem} {saved['origin']}"):
            loop = loop_after(played - len(self.stream.segments))
        elif saved and "learner" in saved and saved.get("origin") == origin:
            loop = loop_after(played)
        else:
            return loop_after(played)
        return loop if loop.resume(saved) else loop_after(played)

    def _comparison(self, outcome: Outcome) -> Comparison:
        """Of the first round, in which no picture has been met before."""
        assert outcome.frozen is not None
        labels = np.full(len(self.dataset), UNLABELLED) if self.any_labels is None else self.any_labels
        return Comparison(outcome.frozen[0].numpy(), outcome.predictions[0].numpy(), labels)

    def _galleries(self, record: Record, comparison: Comparison | None) -> Record:
        dataset, runs, recipe = self.dataset, self.workspace.runs, self.recipe
        examples = {}
        if comparison:
            examples = collect_examples(dataset, comparison, self.classes, recipe.samplers, recipe.projections)
        if examples or not recipe.samplers:
            return {"examples": {kind: write_gallery(runs, record, one, kind) for kind, one in examples.items()}}
        gallery = collect_gallery(dataset, self.stream.shifts, recipe.samplers[0], recipe.projections)
        return {"gallery": write_gallery(runs, record, gallery)}

    def _write_restored(self, folder: Path, force: bool) -> None:
        shifts, recipe = list(dict.fromkeys(self.stream.shifts)), self.recipe
        with staged_folder(folder, force) as place:
            export_pictures(place, self.dataset, shifts, recipe.samplers[0], recipe.projections, force)

    def execute(self, outputs: Outputs | None = None) -> Record:
        outputs = outputs or Outputs()
        require_writable(self.workspace.runs)
        adapter = Adapter.of(self.recipe)
        carried = CarriedState(outputs.state, adapter) if outputs.state else None
        adapter.health.classes_may_be_few = self.stream.setting == "correlated"
        if self.dataset.source.corruptions:  # where no verdict needs the frozen model's predictions anyway
            adapter.probed = min(adapter.probed, math.ceil(self.stream.batch_size / PROBED_ONE_IN))
        with self.dataset:
            self.plan.announce(self.confirm_long_job)
            loop = self._loop(adapter, carried, outputs)
            self.outcome = outcome = loop.run()
            if carried or outputs.restored:
                loop.save()
            record = self.description(loop.origin)
        result = summarise(outcome, adapter, self.stream, self.labels)
        record |= {"result": result, "batches": outcome.batches}
        if self.labels is not None:
            record["wrong"] = [packed(one) for one in wrong_pictures(outcome, self.labels)]
            if self.dataset.source.is_like_imagenet_c() and self.recipe.source.classes == IMAGENET_CLASSES:
                result["mce"] = mean_corruption_error(result["segments"])

        files: list[tuple[Output, bytes]] = []
        if outputs.model:
            saved = choose_saved_model(adapter, self.dataset, self.stream, outcome, self.labels)
            result["saved_model"] = saved.describe()
            files += self.classifier.saved_files(saved.model, outputs.model)
        if outputs.predictions:
            files.append((outputs.predictions, predictions_csv(self.dataset, self.stream, outcome, self.classes)))
        comparison = None if self.dataset.source.corruptions else self._comparison(outcome)
        if comparison:
            result["verdict"] = verdict(comparison, self.classes, adapter.recipe.source.classes)
            result["verdict"] |= measure_drift(self.recipe.classifier, self.dataset)
            if outputs.to_label:
                files.append((outputs.to_label, to_label_csv(self.dataset, comparison.to_label())))
        if self.keeps_gallery:
            record |= self._galleries(record, comparison)
        path = write_record(self.workspace.runs, record, describe_device(adapter.device))

        with ExitStack() as unfinished:
            for output, content in files:
                unfinished.enter_context(output.claimed(content, self.workspace.checkpoints))
            if outputs.restored:
                self._write_restored(outputs.restored, outputs.force)
            if carried:
                segments = loop.reader.stream.earlier_segments + len(self.stream.segments)
                carried.write(segments, f"{loop.checkpoint.stem} {loop.origin}")
                loop.leave_receipt()
                carried.remove_earlier_receipt(loop.checkpoint)
            else:
                loop.checkpoint.unlink(missing_ok=True)
        return record | {"path": str(path)}
