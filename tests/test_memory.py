"""Steps on a CPU whose memory is short."""

import subprocess
import sys

import pytest
import torch
from torch import nn

from dtape_cli.adapter import memory
from dtape_cli.allocator import HAS_GLIBC
from dtape_cli.api import Adapter
from dtape_cli.errors import UserError

SIDE = 112
# Prints the share of a gigabyte of freed tensors that stays resident: with much memory to spare, little, and much.
KEEPS_FREED_TENSORS = """
from dtape_cli.allocator import trim_heap, tune_allocator
tune_allocator()
import psutil, torch
from torch import nn
from dtape_cli.adapter import memory
from dtape_cli.api import Adapter

net = nn.Sequential(nn.Conv2d(3, 64, 1), nn.BatchNorm2d(64), nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(64, 2))
adapter, x = Adapter(net, "tent", size=64), torch.rand(32, 3, 64, 64)
needed = memory.least_memory(adapter.method, adapter.recipe.source, len(x))
for times in (10, 1.5, 10):
    memory.free_memory = lambda: times * needed
    adapter(x)
    trim_heap()
    before = psutil.Process().memory_info().rss
    tensors = [torch.ones(2**25) for _ in range(8)]
    del tensors[:-1]  # the last one holds the top of the heap in place
    print((psutil.Process().memory_info().rss - before) / 2**30)
    del tensors
"""


@pytest.fixture(scope="module")
def large():
    return torch.rand(64, 3, SIDE, SIDE, generator=torch.Generator().manual_seed(0))


def test_a_batch_that_cannot_fit_is_refused_before_it_starts(tiny_model, large, monkeypatch):
    monkeypatch.setattr(memory, "_granted", 0)
    monkeypatch.setattr("dtape_cli.limits.free_memory", lambda: 20_000_000)
    net = nn.Sequential(nn.Conv2d(3, 32, 1), nn.BatchNorm2d(32), nn.ReLU(), nn.Conv2d(32, 3, 1), tiny_model.net)
    adapter = Adapter(net, "tent", size=SIDE)
    with pytest.raises(UserError, match=r"A step on 64 images needs .* of memory.*`batch_size`"):
        adapter(large)
    assert adapter.steps == 0 and len(adapter(large[:2])) == 2


@pytest.mark.parametrize(("spare", "trims"), [(0, 2), (2**50, 0)])
def test_memory_far_beyond_a_steps_need_is_given_back_before_each(tiny_model, large, monkeypatch, spare, trims):
    calls = []
    monkeypatch.setattr(memory, "WORTH_WATCHING_FROM", 0)
    monkeypatch.setattr(memory, "MOST_SPARE_BYTES", spare)
    monkeypatch.setattr(memory, "trim_heap", lambda: calls.append(1))
    adapter = Adapter(tiny_model.net, "deyo", size=SIDE)
    for x in large.split(32):
        adapter(x)
    assert len(calls) == trims


@pytest.mark.skipif(not HAS_GLIBC, reason="only glibc's allocator is tuned")
def test_freed_tensors_are_kept_only_while_memory_is_ample():
    printed = subprocess.check_output([sys.executable, "-c", KEEPS_FREED_TENSORS], text=True)
    ample, short, ample_again = map(float, printed.split())
    assert min(ample, ample_again) > 0.75 and short < 0.4
