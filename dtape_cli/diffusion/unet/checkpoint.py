"""Finding a diffusers model on disk or on the Hub, and naming it by content, without loading it."""

import json
import re
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any

from dtape_cli.datasets.stamps import file_stamp
from dtape_cli.digests import digest_of, file_digest
from dtape_cli.errors import UserError, first_line
from dtape_cli.progress import log

WEIGHT_FILES = (  # the first that exists is used; an index names the shards of a large model
    "diffusion_pytorch_model.safetensors",
    "diffusion_pytorch_model.safetensors.index.json",
    "diffusion_pytorch_model.bin",
    "diffusion_pytorch_model.fp16.safetensors",
    "diffusion_pytorch_model.fp16.bin",
)
DEFAULT_WIDTHS = (224, 448, 672, 896)  # diffusers'
WORK_OF_THE_DDPM = 1.16e8
PREDICTION_TYPES = ("epsilon", "v_prediction", "sample")
HUB_ID = re.compile(r"(?P<repo_id>\w[\w.-]*/\w[\w.-]*)(@(?P<revision>\w[\w./-]*))?")
SUPPORTED = (
    "Give `diffusion` a folder from `dtape train`, or an unconditional pixel-space diffusers model (a UNet2DModel and "
    "its DDPM schedule)."
)


def _read_config(path: Path) -> dict[str, Any]:
    try:
        return dict(json.loads(path.read_bytes()))
    except (ValueError, TypeError) as error:
        raise UserError(f"{path} is damaged ({first_line(error)}). Download or save the model again.") from error


@dataclass(unsafe_hash=True)
class DiffusionCheckpoint:
    weights: Path
    stamp: bytes  # so that a model that was saved again is another
    unet: dict[str, Any] = field(hash=False)
    scheduler: dict[str, Any] = field(hash=False)

    @property
    def size(self) -> int:
        size: Any = self.unet.get("sample_size")
        sides = set(size) if isinstance(size, list) else {size}
        if len(sides) != 1 or not size:
            raise UserError(f"The sample_size of {self.weights.parent} is {size}. dtape needs one, and a square one.")
        return int(sides.pop())

    @property
    def work(self) -> float:
        """Of one pass, roughly, in passes of the DDPM: each level has half the side of the one above."""
        widths = self.unet.get("block_out_channels", DEFAULT_WIDTHS)
        areas = sum((width * self.size / 2**level) ** 2 for level, width in enumerate(widths))
        return float(areas * (self.unet.get("layers_per_block", 2) + 1) / WORK_OF_THE_DDPM)

    @property
    def variant(self) -> str | None:
        return "fp16" if ".fp16" in self.weights.suffixes else None

    @cached_property
    def digest(self) -> str:
        files = [self.weights]
        if self.weights.suffix == ".json":
            files = sorted(self.weights.parent.glob("diffusion_pytorch_model-*.safetensors"))
        configs = [{k: v for k, v in c.items() if not k.startswith("_")} for c in (self.unet, self.scheduler)]
        if self.scheduler.get("thresholding"):
            configs.append({"thresholded": True})  # shards of 0.1.0 were made without it
        return digest_of([*map(file_digest, files), configs])


def _in_folder(folder: Path) -> DiffusionCheckpoint | None:
    """Pipelines keep their parts in subfolders; the first diffusers models keep them side by side."""
    weights = [path for place in (folder / "unet", folder) for name in WEIGHT_FILES if (path := place / name).exists()]
    schedules = [path for place in (folder / "scheduler", folder) if (path := place / "scheduler_config.json").exists()]
    if not (weights and schedules and weights[0].with_name("config.json").exists()):
        return None
    unet, scheduler = _read_config(weights[0].with_name("config.json")), _read_config(schedules[0])
    is_latent = (folder / "vqvae").exists() or (folder / "vae").exists() or unet.get("in_channels", 3) not in (1, 3)
    is_conditional = unet.get("num_class_embeds") or unet.get("class_embed_type")
    if unet.get("_class_name") != "UNet2DModel" or is_latent or is_conditional or "beta_schedule" not in scheduler:
        raise UserError(f"{folder} is a latent, conditional or continuous-time model. {SUPPORTED}")
    if scheduler.get("prediction_type", "epsilon") not in PREDICTION_TYPES:
        raise UserError(f"{folder} has the unknown prediction_type '{scheduler['prediction_type']}'. {SUPPORTED}")
    return DiffusionCheckpoint(weights[0], file_stamp(weights[0]), unet, scheduler)


def find_checkpoint(name: str) -> DiffusionCheckpoint | None:
    """Look on this machine alone: in a folder of that name, then in the Hub's cache."""
    folder = Path(name).expanduser()
    if folder.is_dir():
        return _in_folder(folder)
    if not (hub_id := HUB_ID.fullmatch(name)):
        return None
    from huggingface_hub import try_to_load_from_cache

    for config in ("config.json", "unet/config.json"):
        if isinstance(found := try_to_load_from_cache(hub_id["repo_id"], config, revision=hub_id["revision"]), str):
            return _in_folder(Path(found).parents[config.count("/")])
    return None


def obtain_checkpoint(name: str) -> DiffusionCheckpoint:
    if found := find_checkpoint(name):
        return found
    hub_id = HUB_ID.fullmatch(name)
    if Path(name).exists() or not hub_id:
        raise UserError(
            f"There is no diffusion model in {name}: it needs the UNet's config.json and weights, and the "
            f"scheduler_config.json that a pipeline's save_pretrained writes. {SUPPORTED}"
        )
    from huggingface_hub import snapshot_download

    log.info(f"Downloading {name} from huggingface.co.")
    mend = "Check the name and the network, or give `diffusion` a local folder."
    for weights in WEIGHT_FILES:
        try:
            files = weights.replace(".safetensors.index.json", "*.safetensors*")
            wanted = ["*config.json", files, f"unet/{files}"]
            # Only one file is large. A second connection fails where HF_HUB_ETAG_TIMEOUT is set to years.
            folder = snapshot_download(
                hub_id["repo_id"], revision=hub_id["revision"], allow_patterns=wanted, max_workers=1
            )
        except Exception as error:  # the Hub's client lets its HTTP library's errors through
            raise UserError(f"Cannot download the diffusion model {name} ({first_line(error)}). {mend}") from error
        if found := _in_folder(Path(folder)):
            return found
    raise UserError(f"{name} did not yield a UNet and a schedule. {mend}")
