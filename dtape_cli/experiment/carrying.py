"""A state that is carried from run to run, and is neither lost nor applied twice."""

from pathlib import Path

from dtape_cli.adapter.adapter import Adapter
from dtape_cli.adapter.state_file import Lineage, write_state
from dtape_cli.datasets.stamps import file_stamp
from dtape_cli.progress import log


class CarriedState:
    def __init__(self, path: Path, adapter: Adapter) -> None:
        """Loads the file into the adapter, if there is one."""
        adapter.require_storable("`state`")
        self.path, self._adapter = path, adapter
        self._stamp = file_stamp(path) if path.exists() else None
        self.lineage: Lineage | None = None
        if self._stamp:
            self.lineage = adapter.restore(path)
            log.info(f"Going on from {path}, after {adapter.steps:,} steps.")

    @property
    def id(self) -> str | None:
        return self.lineage.id if self.lineage else None

    def was_written_by(self, run: str) -> bool:
        return self.lineage is not None and self.lineage.run == run

    def remove_earlier_receipt(self, latest: Path) -> None:
        earlier = (self.lineage.run or "").partition(" ")[0] if self.lineage else ""
        for path in latest.parent.glob("*.ckpt"):
            if path.stem == earlier and path != latest:
                path.unlink(missing_ok=True)

    def write(self, segments: int, run: str) -> None:
        """If another run has written the file meanwhile, that one stays, and this goes beside it."""
        is_as_found = not self.path.exists() or file_stamp(self.path) == self._stamp
        adapter = self._adapter
        write_state(self.path, adapter.recipe.identity, adapter.state(), Lineage(segments, run), is_as_found)
