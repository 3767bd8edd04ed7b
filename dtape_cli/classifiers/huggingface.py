"""transformers' image classifiers: loading them, and saving them as transformers itself does."""

import tempfile
from contextlib import suppress
from pathlib import Path
from typing import Any

from torch import nn

from dtape_cli.errors import UserError, first_line

PREFIX = "hf:"
FILES = ("model.safetensors", "config.json", "preprocessor_config.json")


def _transformers() -> Any:
    try:
        import transformers
    except ImportError as error:
        raise UserError(
            f"This model needs the hf extra ({first_line(error)}). In dtape's checkout, run pip install '.[hf]'."
        ) from error
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    return transformers


def _processor(name: str) -> Any:
    return _transformers().AutoImageProcessor.from_pretrained(name, trust_remote_code=False)


def load_transformers_model(name: str, has_other_weights: bool) -> nn.Module:
    """No code that comes with a model is run."""
    classifiers = _transformers().AutoModelForImageClassification
    try:
        net, report = classifiers.from_pretrained(name, trust_remote_code=False, output_loading_info=True)
    except Exception as error:  # the Hub's client lets its HTTP library's errors through
        raise UserError(
            f"Cannot load {name} as a transformers image classifier ({first_line(error)}). Check the name or the "
            "folder, and the network."
        ) from error
    missing = sorted(key for key in report["missing_keys"] if not key.endswith("num_batches_tracked"))
    if missing and not has_other_weights:  # transformers leaves them random
        raise UserError(f"{name} has no weights for {missing[0]}. Name a model that was trained to classify.")
    model: nn.Module = net
    return model


def serialise_folder(net: Any) -> dict[str, bytes]:
    """Those of FILES that the model has."""
    with tempfile.TemporaryDirectory() as name:
        net.save_pretrained(name, max_shard_size=10**13)
        with suppress(OSError, ValueError):  # it came without one
            _processor(net.name_or_path).save_pretrained(name)
        return {file: Path(name, file).read_bytes() for file in FILES if Path(name, file).exists()}
