"""The folder that holds datasets, models, projections and runs, and its dtape.toml of defaults."""

import difflib
import os
import tomllib
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path, PureWindowsPath
from typing import Any

from dtape_cli.assets import EMBEDDED
from dtape_cli.errors import UserError, first_line
from dtape_cli.files import write_atomically
from dtape_cli.limits import LARGEST_SIZE
from dtape_cli.progress import log
from dtape_cli.text import printable
from dtape_cli.user_code import is_file_spec

KEYS: dict[str, Any] = {
    "data": str, "clean": Path, "classes": Path, "limit": int,
    "model": str, "weights": Path, "size": int, "mean": list, "std": list,
    "crop": float, "interpolation": str, "bit_depth": int,
    "method": str, "batch_size": int, "seed": int,
    "sampler": str, "diffusion": str, "projection_seed": int, "precision": str,
    "device": str, "cache": Path,
}  # fmt: skip
EXPECTED = {
    str: "text in quotes",
    Path: "a path in quotes",
    int: "a whole number",
    float: "a number with a decimal point",
    list: "a list of numbers",
}
WINDOWS_MEND = "Write Windows paths in single quotes or with forward slashes."


@dataclass
class Workspace:
    root: Path
    is_chosen: bool = True  # by the user, and not just found as ./data

    @classmethod
    def at(cls, workdir: Path | None) -> "Workspace":
        chosen = workdir or os.environ.get("DTAPE_WORKDIR")
        root = Path(chosen or "data").expanduser().absolute()
        if root.exists() and not root.is_dir():
            raise UserError(f"The workspace {root} is not a folder. Choose another with `workdir`.")
        return cls(root, bool(chosen))

    @property
    def projections(self) -> Path:
        return Path(self.defaults.get("cache", self.root / "projections"))

    @property
    def engines(self) -> Path:
        return self.root / "engines"

    @property
    def keys(self) -> Path:
        return self.root / "keys"

    @property
    def models(self) -> Path:
        return self.root / "models"

    @property
    def runs(self) -> Path:
        return self.root / "runs"

    @property
    def checkpoints(self) -> Path:
        return self.root / "checkpoints"

    @property
    def config(self) -> Path:
        return self.root / "dtape.toml"

    def _config_text(self) -> str:
        return self.config.read_bytes().decode("utf-8-sig") if self.config.exists() else ""

    @cached_property
    def defaults(self) -> dict[str, Any]:
        try:
            found = tomllib.loads(self._config_text())
        except ValueError as error:
            raise UserError(f"{self.config} is not TOML in UTF-8 ({first_line(error)}). {WINDOWS_MEND}") from error
        defaults = {}
        for written, value in found.items():
            if (key := written.replace("-", "_")) in KEYS:
                defaults[key] = self._interpret(key, value)
            elif close := difflib.get_close_matches(key.lower(), KEYS, n=1, cutoff=0.75):
                raise UserError(f"{self.config} has the unknown key '{written}'. Did you mean '{close[0]}'?")
            elif isinstance(value, dict) and (inside := sorted(value.keys() & KEYS)):
                raise UserError(f"{self.config} has '{inside[0]}' under [{written}]. Move it to the top of the file.")
            else:
                log.warning(f"{self.config}: dtape does not use the key '{written}'.")
        return defaults

    def _interpret(self, key: str, value: Any) -> Any:
        kind = KEYS[key]
        if type(value) is not (str if kind is Path else kind):
            raise UserError(f"In {self.config}, '{key}' is {value!r}. Make it {EXPECTED[kind]}.")
        if kind is list:
            return ",".join(map(str, value))
        if kind is float:
            return value
        if isinstance(value, int):
            if value < (least := 0 if key.endswith("seed") else 1):
                raise UserError(f"In {self.config}, '{key}' is {value}. Make it {least} or more.")
            if key == "size" and value > LARGEST_SIZE:
                raise UserError(f"In {self.config}, 'size' is {value}. Make it {LARGEST_SIZE} or less.")
            return value
        return self._resolve_text(key, value)

    def _resolve_text(self, key: str, value: str) -> str | Path:
        """Paths are relative to the workspace."""
        if printable(value) != value:  # "C:\new" is valid TOML, with a line break in it
            raise UserError(f"In {self.config}, a backslash in '{key}' was read as an escape. {WINDOWS_MEND}")
        if os.name != "nt" and "\\" in value:
            value = PureWindowsPath(value).as_posix()
        if key == "model" and value.startswith("hf:") and (self.root / value[3:]).is_dir():
            return f"hf:{self.root / value[3:]}"
        path = self.root / Path(value).expanduser()
        if KEYS[key] is Path:
            return path
        is_model_folder = key == "diffusion" and value != "photo" and path.exists()
        is_path = (key == "data" and value != EMBEDDED) or is_file_spec(value) or is_model_folder
        return str(path) if is_path else value

    def require_trusted(self, key: str) -> None:
        """./data is also where people unpack other people's files, so a dtape.toml there may run nothing unasked."""
        if not self.is_chosen and is_file_spec(self.defaults[key]):
            raise UserError(
                f"{self.config} names Python code as '{key}', and dtape did not run it. If you trust that file, "
                f"choose its workspace: add `workdir={self.root}`, or set DTAPE_WORKDIR."
            )

    def set_default(self, key: str, value: str) -> None:
        """Keeps the file's other keys, and its comments."""
        import tomlkit

        document = tomlkit.parse(self._config_text())
        document[key] = value
        write_atomically(self.config, tomlkit.dumps(document).encode())
