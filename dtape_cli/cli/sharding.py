"""Splitting work among processes, by --shard and by torchrun's rank."""

import json
import os
from dataclasses import dataclass
from datetime import timedelta
from functools import cached_property
from typing import Any

from dtape_cli.cache.planning import Part
from dtape_cli.errors import UserError


def _parse_shard(text: str) -> Part:
    number, _, of = text.partition("/")
    if not (number.isdecimal() and of.isdecimal() and int(number) < int(of) < 2**31):
        raise UserError(f"--shard {text} is not I/N with I from 0 to N - 1. The first of four is --shard 0/4.")
    return Part(int(number), int(of))


@dataclass
class Worker:
    shard: str = "0/1"

    def __post_init__(self) -> None:
        is_torchrun = "TORCHELASTIC_RUN_ID" in os.environ
        self.rank = Part(int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])) if is_torchrun else Part()
        self.part = _parse_shard(self.shard).split(self.rank)

    @cached_property
    def _store(self) -> Any:
        """The ranks meet in torchrun's own, so they need no process group."""
        from torch.distributed.rendezvous import rendezvous

        return next(rendezvous("env://", timeout=timedelta(days=365)))[0]

    def _key(self, topic: str, rank: int) -> str:
        return f"dtape/{os.environ.get('TORCHELASTIC_RESTART_COUNT')}/{topic}/{rank}"

    def wait_for_all(self) -> None:
        if self.rank.of > 1:
            self._store.set(self._key("ready", self.rank.number), "")
            self._store.wait([self._key("ready", number) for number in range(self.rank.of)])

    def gather(self, own: Any) -> list[Any]:
        """Rank 0, which speaks for all, gets what each gives. The others get nothing."""
        if self.rank.of == 1:
            return [own]
        self._store.set(self._key("result", self.rank.number), json.dumps(own))
        if self.rank.number:
            return []
        return [json.loads(self._store.get(self._key("result", number))) for number in range(self.rank.of)]
