"""A method at work: seeded, guarded against tiny batches, watched, and able to start afresh or resume."""

import copy
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import asdict
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from dtape_cli.classifiers.classifier import Classifier
from dtape_cli.classifiers.statistics import blending_with_source, source_share
from dtape_cli.devices import has_fast_bf16
from dtape_cli.errors import UserError, explained, require_choice
from dtape_cli.experiment.health import ENOUGH_IMAGES, Health
from dtape_cli.methods.registry import MethodChoice

PROBED = 32  # images of each batch that the frozen model also sees
MODULE_INTERNALS = frozenset(vars(nn.Module()))


def uses_bf16(precision: str, choice: MethodChoice, model: Classifier) -> bool:
    require_choice("classifier precision", precision, ("auto", "fp32", "bf16"))
    pays = choice.kind.prefers_bf16 and has_fast_bf16(model.mean.device) and model.takes_bf16
    return precision == "bf16" or (precision == "auto" and pays)


def _is_plain(value: object) -> bool:
    if type(value) is dict:
        return _is_plain(list(value.items()))
    if type(value) is list or type(value) is tuple:
        return all(map(_is_plain, value))
    return value is None or type(value) in (bool, int, float, str, Tensor)


def _is_constant(value: object) -> bool:
    return callable(value) or getattr(getattr(value, "__dataclass_params__", None), "frozen", False)


class Learner:
    def __init__(
        self,
        source: Classifier,
        choice: MethodChoice,
        batch_size: int | None,  # None: that of the first batch
        seed: int,
        bf16: bool,
        is_sorted: bool = False,
    ) -> None:
        self.source = copy.copy(source)  # the same weights, with a precision of its own
        self.source.use_bf16 = bf16
        self.choice, self.batch_size, self.seed = choice, batch_size, seed
        self.device = source.mean.device
        self.health = Health(source.classes, is_sorted)
        self.reset()

    def reset(self) -> None:
        self.steps = 0
        with self._own_random_state():
            self.method = self.choice.build(self.source)

    def step_seed(self) -> int:
        """Each step's draws follow from the seed and the step, so they are all the random state there is."""
        return int(np.random.SeedSequence([self.seed, self.steps]).generate_state(1)[0])

    @contextmanager
    def _own_random_state(self) -> Iterator[None]:
        on_cuda = self.device.type == "cuda"
        with torch.random.fork_rng([self.device] if on_cuda else [], device_type="cuda"):
            torch.default_generator.manual_seed(self.step_seed())
            if on_cuda:
                torch.cuda.default_generators[self.device.index].manual_seed(self.step_seed())
            elif self.device.type == "mps":
                torch.mps.manual_seed(self.step_seed())
            yield

    def __call__(self, x: Tensor, views: Sequence[Tensor]) -> Tensor:
        self.steps += 1
        # A short batch leans on the source's statistics. A small batch size that was asked for is left as it is.
        self.batch_size = self.batch_size or len(x)
        share = source_share(len(x)) if len(x) < self.batch_size else 0.0
        guard = blending_with_source(self.method, share, len(x)) if share or len(x) == 1 else nullcontext()
        # A fault in a method of the user's own keeps its traceback.
        failure = f"The method {self.choice.name} cannot run this classifier", "Choose another method."
        explanation = explained(*failure) if self.choice.code_digest is None else nullcontext()
        with self._own_random_state(), torch.enable_grad(), guard, explanation:
            logits = self.method(x, views)
        if not isinstance(logits, Tensor) or logits.shape != (len(x), self.source.classes):
            raise UserError(f"The method {self.choice.name} must return logits of shape (images, classes). Mend it.")
        logits = logits.detach()
        if not logits.softmax(1).isfinite().all():
            raise UserError(f"The method {self.choice.name} diverged: its logits are not finite. Lower --lr.")
        if self.method.adapts:
            probed = max(PROBED, ENOUGH_IMAGES - len(self.health.adapted))
            self.health.observe(logits[:probed].argmax(1).tolist(), self.source(x[:probed]).argmax(1).tolist())
        return logits

    def _attributes(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self.method).items() if name not in MODULE_INTERNALS}

    def state(self) -> dict[str, Any] | None:
        """All that later steps depend on; None if the method keeps something that cannot be stored safely."""
        optimisers, plain = {}, {}
        for name, value in self._attributes().items():
            if isinstance(value, torch.optim.Optimizer):
                optimisers[name] = value.state_dict()
            elif _is_plain(value):
                plain[name] = value
            elif not _is_constant(value):
                return None
        models, health = self.method.state_dict(), asdict(self.health)
        gradients = {name: p.grad for name, p in self.method.named_parameters() if p.grad is not None}
        parts = {"models": models, "gradients": gradients, "optimisers": optimisers, "attributes": plain}
        return {"steps": self.steps, "health": health, **parts}

    def restore(self, state: dict[str, Any]) -> None:
        self.steps, self.health = state["steps"], Health(**state["health"])
        self.method.load_state_dict(state["models"])
        for name, gradient in state["gradients"].items():
            parameter = self.method.get_parameter(name)
            parameter.grad = torch.empty_like(parameter).copy_(gradient)
        for name, saved in state["optimisers"].items():
            getattr(self.method, name).load_state_dict(saved)
        vars(self.method).update(state["attributes"])
