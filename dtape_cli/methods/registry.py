"""From a --method name and options to a recipe that can build the method."""

import inspect
import json
import math
from dataclasses import dataclass
from typing import Any

from dtape_cli.classifiers.classifier import Classifier
from dtape_cli.classifiers.copying import frozen_copy
from dtape_cli.classifiers.statistics import batch_norms
from dtape_cli.errors import UserError, require_choice
from dtape_cli.methods.adacontrast import AdaContrast
from dtape_cli.methods.base import Method
from dtape_cli.methods.bn import Bn
from dtape_cli.methods.bn_ensemble import BnEnsemble
from dtape_cli.methods.cotta import Cotta
from dtape_cli.methods.dda import Dda
from dtape_cli.methods.dtape import Dtape
from dtape_cli.methods.plus.method import DtapePlus, PlusDirect
from dtape_cli.methods.roid import Roid
from dtape_cli.methods.source import Source
from dtape_cli.methods.tent import Tent
from dtape_cli.user_code import UserCode, is_file_spec, short_spec

METHODS: dict[str, type[Method]] = {
    "source": Source, "bn": Bn, "dda": Dda, "tent": Tent, "roid": Roid, "adacontrast": AdaContrast, "cotta": Cotta,
    "bn-ensemble": BnEnsemble, "dtape": Dtape, "dtape-plus": DtapePlus, "plus-direct": PlusDirect,
}  # fmt: skip
SHARES = ("momentum", "trend_momentum", "threshold", "restore", "source_share")
POSITIVE = ("temperature", "memory", "neighbours", "lopsided")
# The published rates are for BatchNorm networks, which renormalise each batch. Others collapse at them.
RATE_WITHOUT_BATCH_NORM = 0.01


def default_options(kind: type[Method]) -> dict[str, Any]:
    parameters = inspect.signature(kind.__init__).parameters.values()
    return {parameter.name: parameter.default for parameter in parameters if parameter.default is not parameter.empty}


@dataclass(frozen=True)
class MethodChoice:
    name: str
    kind: type[Method]
    given: dict[str, Any]
    code_digest: str | None = None  # of a user's file

    def options_for(self, model: Classifier) -> dict[str, Any]:
        options = default_options(self.kind)
        if "lr" in options and self.code_digest is None and not batch_norms(model):
            options["lr"] = float(f"{options['lr'] * RATE_WITHOUT_BATCH_NORM:g}")
        return options | self.given

    def build(self, model: Classifier) -> Method:
        if model.stray_layer and self.kind.adapts:
            raise UserError(
                f"The classifier runs a {model.stray_layer} that is none of its submodules, so it cannot be adapted. "
                "Make each layer an attribute, and use nn.ModuleList in place of a list."
            )
        # Nothing changes a source model, so it also runs where it cannot be copied.
        own = model if self.kind is Source else frozen_copy(model)
        return self.kind(own, **self.options_for(model))

    def describe(self, model: Classifier) -> dict[str, Any]:
        options, defaults = self.options_for(model), default_options(self.kind)
        changed = [f"{key}={value}" for key, value in options.items() if value != defaults[key]]
        return {
            "name": self.name,
            "label": f"{self.name}({', '.join(changed)})" if changed else self.name,
            "options": json.loads(json.dumps(options, default=repr)),
            "code_digest": self.code_digest,
            "version": self.kind.version,
        }


def _checked(key: str, value: Any, default: Any, is_built_in: bool) -> Any:
    if isinstance(default, float) and type(value) is int:
        value = float(value)
    if isinstance(default, bool | int | float | str) and type(value) is not type(default):
        raise UserError(f"The option {key} is {value!r}. Give a value like its default, {json.dumps(default)}.")
    if is_built_in and type(value) in (int, float):
        low, high = 1e-9 if key in POSITIVE else 0, 1 if key in SHARES else math.inf
        if not (low <= value <= high and math.isfinite(value)):
            raise UserError(f"The option {key} is {value}. Give a value from {low} to {high}.")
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
        require_choice("method", spec, METHODS)
        name, kind, digest = spec, METHODS[spec], None
    if not (isinstance(kind, type) and issubclass(kind, Method)):
        raise UserError(f"{spec} is not a method. Make it a subclass of dtape_cli.methods.Method.")
    defaults = default_options(kind)
    for key in options or {}:
        require_choice(f"option of the method {name}:", key, defaults)
    given = {key: _checked(key, value, defaults[key], digest is None) for key, value in (options or {}).items()}
    return MethodChoice(name, kind, given, digest)
