"""Finding a model's weights in a checkpoint, under any prefix and whatever else it holds."""

import re
from dataclasses import dataclass
from itertools import takewhile

import torch
from torch import Tensor, nn

from dtape_cli.classifiers.weights import Checkpoint, Weights
from dtape_cli.errors import UserError
from dtape_cli.progress import log

AVERAGED = re.compile(r"(?<![a-z])(ema|swa|avg|averaged?|shadow)(?![a-z])")
USUAL_PLACES = ("state_dict", "model_state_dict", "model_state", "model", "net", "network", "weights", "last")
LAYER_ENTRIES = ("weight", "bias", "running_mean", "running_var")
MEND = "Give `model` its architecture."


@dataclass
class Candidate:
    """The tensors under one prefix, by the model's own names."""

    prefix: str
    tensors: Weights

    @property
    def is_averaged(self) -> bool:
        return bool(AVERAGED.search(re.sub(r"(?<=[a-z])(?=[A-Z])", "_", self.prefix).lower()))

    @property
    def rank(self) -> tuple[bool, int]:
        """The lowest is the best."""
        parts = self.prefix.split(".")
        usual = [number for number, place in enumerate(USUAL_PLACES) if place in parts[:1]]
        return not self.is_averaged, -1 if not self.prefix else min(usual, default=len(USUAL_PLACES))


def _plain(name: str) -> str:
    return name.replace("_orig_mod.", "")


def _candidates(checkpoint: Checkpoint, names: list[str]) -> list[Candidate]:
    """A wrapper may be on either side: in the checkpoint's names, or in the model's."""
    levels = zip(*(name.split(".")[:-1] for name in names), strict=False)
    wrappers = [level[0] for level in takewhile(lambda level: len(set(level)) == 1, levels)]
    for depth in range(len(wrappers) + 1):
        own = "".join(f"{part}." for part in wrappers[:depth])
        anchor = "." + names[0].removeprefix(own)
        prefixes = [key[: 1 - len(anchor)] for key in checkpoint.tensors if f".{key}".endswith(anchor)]
        found = [
            Candidate(p, {own + k.removeprefix(p): v for k, v in checkpoint.tensors.items() if k.startswith(p)})
            for p in prefixes
        ]
        if found:
            return found
    return []


def find_tensor(checkpoint: Checkpoint, net: nn.Module, name: str) -> Tensor | None:
    """What the checkpoint holds for one of the model's entries, whatever its shape."""
    candidates = _candidates(checkpoint, [key for key, _ in net.named_parameters()])
    return next((one.tensors[name] for one in sorted(candidates, key=lambda c: c.rank) if name in one.tensors), None)


def _misfit(candidate: Candidate, wanted: Weights, net: nn.Module) -> str | None:
    for name, own in wanted.items():
        if name not in candidate.tensors:
            return f"it lacks {name}"
        if not nn.parameter.is_lazy(own) and candidate.tensors[name].numel() != own.numel():
            return f"size mismatch for {name}: {tuple(candidate.tensors[name].shape)} against {tuple(own.shape)}"
    # Further layers inside the model's own parts, or numbered like them, belong to a deeper model.
    parts = {name.rstrip("0123456789") for name, _ in net.named_children()}
    for name in sorted(candidate.tensors.keys() - set(map(_plain, net.state_dict()))):
        first, *rest = name.split(".")
        if rest and rest[-1] in LAYER_ENTRIES and first.rstrip("0123456789") in parts:
            return f"the model has no {name}"
    return None


def _choose(candidates: list[Candidate], names: list[str], checkpoint: Checkpoint) -> Candidate:
    best, *others = sorted(candidates, key=lambda candidate: candidate.rank)
    for other in others:
        if other.rank == best.rank and not all(torch.equal(best.tensors[n], other.tensors[n]) for n in names):
            places = ", ".join(candidate.prefix.rstrip(".") for candidate in candidates)
            raise UserError(f"{checkpoint.path} holds several sets of weights ({places}). Save the one to use alone.")
    return best


def load_weights(net: nn.Module, checkpoint: Checkpoint) -> str | None:
    """Averaged weights are preferred. Returns their name in the checkpoint, if they were taken."""
    state = net.state_dict(keep_vars=True)
    # Tied weights need one name only, and BatchNorm's counter plays no part in eval mode.
    first_names = {id(value): _plain(name) for name, value in reversed(state.items())}
    wanted = {
        _plain(name): value
        for name, value in state.items()
        if isinstance(value, Tensor) and first_names[id(value)] == _plain(name) and "num_batches_tracked" not in name
    }
    parameters: Weights = {name: value for name, value in wanted.items() if isinstance(value, nn.Parameter)}
    parameters = parameters or wanted
    if not wanted:
        raise UserError(f"The model has no weights, so {checkpoint.path} cannot be its own. {MEND}")

    candidates = _candidates(checkpoint, list(parameters))
    whole = [one for one in candidates if _misfit(one, wanted, net) is None]
    if not whole:
        nearest = max(candidates, key=lambda one: len(one.tensors.keys() & wanted), default=Candidate("", {}))
        raise UserError(f"{checkpoint.path} does not fit this model ({_misfit(nearest, wanted, net)}). {MEND}")
    averaged = [one for one in candidates if one.is_averaged and _misfit(one, parameters, net) is None]
    chosen = _choose(averaged or whole, list(parameters), checkpoint)
    tensors = chosen.tensors
    if _misfit(chosen, wanted, net):  # some averages cover the parameters alone
        tensors = _choose(whole, list(parameters), checkpoint).tensors | tensors

    for name, value in state.items():  # `state` carries the layers' versions, which some need in order to load
        state[name] = tensors.get(first_names[id(value)], tensors.get(_plain(name), value))
    try:
        net.load_state_dict(state)
    except RuntimeError as error:
        cause = str(error).splitlines()[-1].strip()[:240]
        raise UserError(f"{checkpoint.path} does not fit this model ({cause}). {MEND}") from error
    unused = sorted(chosen.tensors.keys() - set(map(_plain, state)))
    if unused:
        log.info(f"The model has no use for {len(unused)} entries of {checkpoint.path.name}, such as {unused[0]}.")
    if not chosen.is_averaged:
        return None
    log.info(f"Using the averaged weights of {checkpoint.path.name}: {chosen.prefix.rstrip('.')}.")
    return chosen.prefix.rstrip(".")
