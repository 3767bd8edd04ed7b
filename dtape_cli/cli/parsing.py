"""Options whose text has a structure of its own, and the defaults of dtape.toml that apply beside them."""

import json
import math
from collections.abc import Collection
from contextlib import suppress
from pathlib import Path
from typing import Any

from dtape_cli.cli.options import MethodOptions, ModelOptions
from dtape_cli.errors import UserError
from dtape_cli.user_code import is_file_spec, split_spec

# Defaults that describe the workspace's own model or data, and so do not apply to another.
TIED_DEFAULTS = {
    "model": ("weights", "size", "crop", "interpolation", "mean", "std", "classes"),
    "data": ("clean", "bit_depth"),
}


def _is_same(given: str, default: str) -> bool:
    if is_file_spec(given) and is_file_spec(default):
        return split_spec(given) == split_spec(default)
    return given == default or Path(given).expanduser().resolve() == Path(default).resolve()


def applicable_defaults(
    defaults: dict[str, Any], keys: Collection[str], model: str | None, data: str | None
) -> dict[str, Any]:
    dropped: set[str] = set()
    for key, given in (("model", model), ("data", data)):
        if given and key in defaults and not _is_same(given, defaults[key]):
            dropped |= {key, *TIED_DEFAULTS[key]}
    return {key: value for key, value in defaults.items() if key in keys and key not in dropped}


def _parse_channels(name: str, text: str) -> list[float]:
    with suppress(ValueError):
        values = [float(part) for part in text.strip("[]() ").replace(",", " ").split()]
        if len(values) in (1, 3) and all(math.isfinite(v) and v <= 1 and (v > 0 or name == "mean") for v in values):
            return values
    raise UserError(f"--{name} is '{text}'. Give one number or three, for images in [0, 1]: --{name} 0.5,0.4,0.4.")


def _parse_value(text: str) -> Any:
    try:
        return json.loads(text.lower() if text in ("True", "False") else text)
    except ValueError:
        return text


def _parse_values(text: str) -> list[Any]:
    """JSON's quotes or brackets keep a comma inside one value."""
    with suppress(ValueError):
        return list(json.loads(f"[{text}]")) or [text]
    return [_parse_value(part.strip()) for part in text.split(",")]


def parse_method_options(options: MethodOptions) -> dict[str, list[Any]]:
    """The values to try for each."""
    flags = {key: getattr(options, key) for key in ("lr", "conditional", "averaging")}
    given = {key: [value] for key, value in flags.items() if value is not None}
    for pair in options.option or ():
        key, equals, text = pair.partition("=")
        if not equals:
            raise UserError(f"--option {pair} has no value. Write --option KEY=VALUE.")
        key = key.replace("-", "_")
        if key in given:
            raise UserError(f"The option {key} is given twice. To try several values, write --option {key}=A,B.")
        given[key] = _parse_values(text)
    return given


def parse_preprocessing(options: ModelOptions) -> dict[str, Any]:
    """Just the parts that were given."""
    plain = {key: value for key in ("size", "crop", "interpolation") if (value := getattr(options, key))}
    channels = {key: _parse_channels(key, text) for key in ("mean", "std") if (text := getattr(options, key))}
    return plain | channels
