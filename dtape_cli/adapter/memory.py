"""Making room for a step, or refusing it. A GPU does so by itself, but on a CPU the system would end the process."""

import psutil

from dtape_cli.allocator import allow_heap_growth, trim_heap
from dtape_cli.classifiers.classifier import Classifier
from dtape_cli.limits import free_memory, require_memory
from dtape_cli.methods.base import Method

ALIVE_AT_ONCE = 3  # activations of the largest size, in a pass without gradients
WORTH_WATCHING_FROM = 2**26  # bytes a step; smaller ones are too quick to ask the system each time
GROWTH_WITH_GAPS = 2  # times what it needs, by which one step may grow the heap
MOST_SPARE_BYTES = 1.5e9  # that the process may hold beyond what a step needs

_granted = 0  # the allocator keeps what a step has freed, so later steps find that much again


def least_memory(method: Method, model: Classifier, images: int) -> int:
    """In bytes, for one step. It errs low, so that nothing is refused that would fit."""
    learns = method.is_learning and any(parameter.requires_grad for parameter in method.parameters())
    kept = method.passes_kept * model.bytes_kept if learns else 0
    in_fp32 = images * (kept + ALIVE_AT_ONCE * model.bytes_of_largest)
    return int(in_fp32 / 2 if model.use_bf16 else in_fp32)


def require_room(method: Method, model: Classifier, images: int) -> None:
    global _granted
    if model.mean.device.type != "cpu":
        return
    needed = least_memory(method, model, images)
    if needed > _granted:
        require_memory(needed, f"A step on {images:,} images", "Lower `batch_size`.", held=_granted)
        _granted = needed
    if needed < WORTH_WATCHING_FROM:
        return
    allow_heap_growth(free_memory() >= GROWTH_WITH_GAPS * needed)
    # Passes over ever other numbers of images leave gaps that later ones do not fit, and those pile up without end.
    if psutil.Process().memory_info().rss > needed + MOST_SPARE_BYTES:
        trim_heap()
