"""The files that `adapt` writes: their options, and checking them before any work."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Option

from dtape_cli.cli.options import Force
from dtape_cli.errors import UserError

if TYPE_CHECKING:
    from dtape_cli.cli.job import Job
    from dtape_cli.experiment.outputs import Outputs


@dataclass
class ResultOptions:
    predictions: Annotated[Path | None, Option(metavar="FILE.csv", help="Write each image's prediction.")] = None
    top_k: Annotated[int, Option(min=1, metavar="K", help="Classes an image, in the predictions.")] = 1
    to_label: Annotated[
        Path | None, Option(metavar="FILE.csv", help="Write up to 40 images whose labels would settle the verdict.")
    ] = None
    restored: Annotated[Path | None, Option(metavar="DIR", help="Write the restored pictures.")] = None
    save_model: Annotated[
        Path | None, Option(metavar="PATH", help="Write the adapted weights: safetensors, or for hf: a folder.")
    ] = None
    state: Annotated[
        Path | None, Option(metavar="FILE", help="Go on from this state if it exists, and write it at the end.")
    ] = None
    force: Force = False

    @property
    def paths(self) -> list[Path]:
        return [path for path in (self.predictions, self.to_label, self.restored, self.save_model, self.state) if path]


def _refuse_contradictions(options: ResultOptions, job: "Job", setting: str) -> None:
    places = [path.resolve() for path in options.paths]
    for number, place in enumerate(places):
        if any(place.is_relative_to(other) for other in places[:number] + places[number + 1 :]):
            raise UserError(f"Two results would go to the same file or folder, {place}. Give each its own.")
    if options.top_k > 1 and not options.predictions:
        raise UserError("--top-k adds columns to the predictions. Add --predictions FILE.csv.")
    if options.state and setting == "reset":
        raise UserError("The reset setting starts afresh, so it would lose the state. Leave out --state.")
    if options.to_label and job.source.corruptions:
        raise UserError("--to-label is for the verdict on your own data, and this is a benchmark. Leave it out.")
    if options.to_label and options.state:
        raise UserError("The labels are for repeating this run, and --state would make the repeat differ. Use one.")


def checked_outputs(
    options: ResultOptions, job: "Job", setting: str, further_inputs: Sequence[Path | None]
) -> "Outputs":
    from dtape_cli.experiment.outputs import Outputs
    from dtape_cli.files import Output, require_apart, require_empty_folder

    def checked(path: Path, *inputs: Path | None) -> Output:
        job.require_outside_inputs(path, *further_inputs, *inputs)
        return Output.checked(path, options.force, claims=job.workspace.checkpoints)

    _refuse_contradictions(options, job, setting)
    outputs = Outputs(top_k=options.top_k, restored=options.restored, state=options.state, force=options.force)
    outputs.predictions = checked(options.predictions, job.model.weights) if options.predictions else None
    outputs.to_label = checked(options.to_label, job.model.weights) if options.to_label else None
    if path := options.save_model:
        from dtape_cli.classifiers.huggingface import FILES, PREFIX

        is_folder = (job.model.model or "").startswith(PREFIX) and path.suffix != ".safetensors"
        outputs.model = [checked(path / name) for name in FILES] if is_folder else [checked(path)]
    if options.state:
        job.require_outside_inputs(options.state, *further_inputs, job.model.weights)
        Output.checked(options.state, force=True)
    if options.restored:
        job.require_outside_inputs(options.restored)
        require_apart(options.restored, Path(job.source.name))
        require_empty_folder(options.restored, options.force)
    return outputs
