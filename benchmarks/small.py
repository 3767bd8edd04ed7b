"""Training a small diffusion model, and its projections beside those of a diffusers model."""

import tempfile
import time
from functools import partial

from benchmarks.compute import run_projector, sample
from benchmarks.timing import medians, print_row
from dtape_cli.api import train
from dtape_cli.devices import to_tensor
from dtape_cli.diffusion.projector import Projector
from dtape_cli.diffusion.settings import Restore

IMAGES, MINUTES = 200, 0.5  # a model's speed does not depend on how well it is trained


def small_model(options):
    device, pixels = str(options.device), sample(IMAGES)
    clean = to_tensor(sample(IMAGES, None))
    with tempfile.TemporaryDirectory() as folder:
        started = time.perf_counter()
        train(clean, folder, minutes=MINUTES, device=device)
        print_row(f"`train(minutes={MINUTES})` on {IMAGES} images", time.perf_counter() - started, "s")

        projectors = {"small": Projector(folder, device=device), "large": Projector(options.diffusion, device=device)}
        contenders = {name: partial(run_projector, one, Restore(), pixels) for name, one in projectors.items()}
        seconds = medians(contenders, options.repeats)
    small, large = IMAGES / seconds["small"], IMAGES / seconds["large"]
    precision = projectors["large"].backend(Restore()).precision_for(Restore())
    work = f"`restore` with a small model against {options.diffusion}"
    print_row(work, small, "images/s", large, small / large, f"the baseline in {precision}")
