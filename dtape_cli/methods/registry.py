"""From a method's name and options to a recipe that can build the method."""

import importlib
import inspect
import json
import math
from dataclasses import dataclass, replace
from typing import Any, Literal, get_args, get_origin

from dtape_cli.classifiers.classifier import Classifier
from dtape_cli.classifiers.copying import frozen_copy
from dtape_cli.classifiers.statistics import batch_norms
from dtape_cli.diffusion.reference import Reference
from dtape_cli.errors import UserError, require_choice
from dtape_cli.method_names import METHODS
from dtape_cli.methods.base import Method
from dtape_cli.methods.clean import CleanImages
from dtape_cli.methods.published import Benchmark, benchmark_for
from dtape_cli.methods.ranges import Range
from dtape_cli.methods.source import Frozen
from dtape_cli.user_code import UserCode, is_file_spec, short_spec

# The rates published for CIFAR are for BatchNorm networks, which renormalise each batch. Others collapse at them.
RATE_WITHOUT_BATCH_NORM = 0.01


def built_in(name: str) -> type[Method]:
    require_choice("method", name, METHODS)
    module, _, kind = METHODS[name].partition(":")
    found: type[Method] = getattr(importlib.import_module(f"dtape_cli.methods.{module}"), kind)
    return found


def _options(kind: type[Method]) -> dict[str, inspect.Parameter]:
    parameters = inspect.signature(kind.__init__).parameters
    return {name: parameter for name, parameter in parameters.items() if parameter.default is not parameter.empty}


def default_options(kind: type[Method]) -> dict[str, Any]:
    return {name: parameter.default for name, parameter in _options(kind).items()}


@dataclass(frozen=True)
class MethodChoice:
    name: str
    kind: type[Method]
    given: dict[str, Any]
    code_digest: str | None = None  # of a user's file

    def with_options(self, options: dict[str, Any]) -> "MethodChoice":
        known = _options(self.kind)
        for key in options:
            require_choice(f"option of the method {self.name}:", key, known)
        return replace(self, given={key: _checked(known[key], value) for key, value in options.items()})

    def _defaults_for(self, model: Classifier) -> dict[str, Any]:
        own = default_options(self.kind)
        return own | {key: value for key, value in self.kind.defaults_for(model).items() if key in own}

    def options_for(self, model: Classifier) -> dict[str, Any]:
        options = self._defaults_for(model)
        is_published = benchmark_for(model) is Benchmark.IMAGENET_C and Benchmark.IMAGENET_C in self.kind.published
        if "lr" in options and self.code_digest is None and not batch_norms(model) and not is_published:
            options["lr"] = float(f"{options['lr'] * RATE_WITHOUT_BATCH_NORM:g}")
        return options | self.given

    def takes(self, argument: str) -> bool:
        """Whether it asks for `reference` or `clean`, by an argument without a default."""
        return argument in inspect.signature(self.kind.__init__).parameters.keys() - _options(self.kind)

    def build(self, model: Classifier, reference: Reference | None = None, clean: CleanImages | None = None) -> Method:
        if model.stray_layer and self.kind.adapts:
            raise UserError(
                f"The classifier runs a {model.stray_layer} that is none of its submodules, so it cannot be adapted. "
                "Make each layer an attribute, and use nn.ModuleList in place of a list."
            )
        # Nothing changes a source model, so it also runs where it cannot be copied.
        own = model if self.kind is Frozen else frozen_copy(model)
        domain = {name: value for name, value in (("reference", reference), ("clean", clean)) if self.takes(name)}
        return self.kind(own, **domain, **self.options_for(model))

    def describe(self, model: Classifier) -> dict[str, Any]:
        options, defaults = self.options_for(model), self._defaults_for(model)
        changed = [f"{key}={value}" for key, value in options.items() if value != defaults[key]]
        return {
            "name": self.name,
            "label": f"{self.name}({', '.join(changed)})" if changed else self.name,
            "options": json.loads(json.dumps(options, default=repr)),
            "code_digest": self.code_digest,
            "version": self.kind.version,
        }


def _checked(option: inspect.Parameter, value: Any) -> Any:
    key, default = option.name, option.default
    if isinstance(default, float) and type(value) is int:
        value = float(value)
    if isinstance(default, bool | int | float | str) and type(value) is not type(default):
        raise UserError(f"The option {key} is {value!r}. Give a value like its default, {json.dumps(default)}.")
    if get_origin(option.annotation) is Literal:
        require_choice(key, value, get_args(option.annotation))
    for bounds in getattr(option.annotation, "__metadata__", ()):
        if isinstance(bounds, Range) and not (bounds.low <= value <= bounds.high and math.isfinite(value)):
            raise UserError(f"The option {key} is {value}. Give a value from {bounds.low} to {bounds.high}.")
    return value


def choose_method(spec: str | type[Method], options: dict[str, Any] | None = None) -> MethodChoice:
    digest: str | None
    if not isinstance(spec, str):
        name, kind, digest = spec.__name__, spec, ""
    elif is_file_spec(spec):
        code = UserCode(spec)
        name, kind = short_spec(spec), code.load()
        digest = code.digest()
    else:
        name, kind, digest = spec, built_in(spec), None
    if not (isinstance(kind, type) and issubclass(kind, Method)):
        raise UserError(f"{spec} is not a method. Make it a subclass of dtape_cli.methods.Method.")
    return MethodChoice(name, kind, {}, digest).with_options(options or {})
