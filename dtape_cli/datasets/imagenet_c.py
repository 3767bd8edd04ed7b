"""ImageNet-C's five archives, of which only the wanted corruptions and severities are unpacked."""

import re
import shutil
import tarfile
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path, PurePosixPath

from dtape_cli.datasets.base import Shift
from dtape_cli.datasets.class_names import WORDNET_ID
from dtape_cli.datasets.fetching import Download, at_hand, explaining_damage
from dtape_cli.datasets.names import CORRUPTIONS, SEVERITIES, VALIDATION_CORRUPTIONS
from dtape_cli.datasets.trees import find_tree
from dtape_cli.errors import UserError
from dtape_cli.files import write_atomically
from dtape_cli.limits import require_disk
from dtape_cli.progress import log

FOLDER = "ImageNet-C"
HOST = "https://zenodo.org/records/2235448/files"
ROBUSTBENCH_LIST = Download(
    "https://raw.githubusercontent.com/RobustBench/robustbench/78fcc9e/robustbench/helper_files/"
    "imagenet_test_image_ids.txt",
    "sha256:d4121626d07722a0126c35b1563042e46a546f1a05ce705f2cdc635896d58574",
    194_999,
)
LIST_NAME = "imagenet-5000.txt"
PICTURE_NAME = re.compile(r"\w[\w.-]*")
MOST_OVER_THE_MEAN = 1.5  # the noisiest folders are this much larger than the others of their archive, at a guess


@dataclass(frozen=True)
class Group(Download):
    corruptions: Sequence[str]


GROUPS = {
    name: Group(f"{HOST}/{name}.tar", f"md5:{md5}", size, corruptions)
    for name, md5, size, corruptions in (
        ("noise", "e80562d7f6c3f8834afb1ecf27252745", 22_565_673_785, CORRUPTIONS[:3]),
        ("blur", "2d8e81fdd8e07fef67b9334fa635e45c", 7_112_704_951, CORRUPTIONS[3:7]),
        ("weather", "33ffea4db4d93fe4a428c40a6ce0c25d", 12_797_438_995, CORRUPTIONS[7:11]),
        ("digital", "89157860d7b10d5797849337ca2e5c03", 7_757_510_705, CORRUPTIONS[11:]),
        ("extra", "d492dfba5fc162d8ec2c3cd8ee672984", 15_789_490_144, VALIDATION_CORRUPTIONS),
    )
}


def _unpack(path: Path, shifts: list[Shift], folder: Path) -> None:
    """In one pass, since it may be compressed. A shift gets its name only when it is whole.

    Only regular files are copied, and only the last four parts of a name count, so no path or link is followed.
    """
    staging = folder.with_name(f".{folder.name}.unpacking")
    places = {(shift.corruption, str(shift.severity)): Path(f"{shift.corruption}/{shift.severity}") for shift in shifts}
    if staging.exists():
        shutil.rmtree(staging)
    with explaining_damage(path), tarfile.open(path, "r|*") as tar:
        for member in tar:
            tar.members.clear()  # type: ignore[attr-defined]  # a million of them would take a gigabyte
            parts = PurePosixPath(member.name).parts[-4:]
            if not member.isfile() or len(parts) < 4 or (parts[0], parts[1]) not in places:
                continue
            if WORDNET_ID.fullmatch(parts[2]) and PICTURE_NAME.fullmatch(parts[3]):
                target = staging.joinpath(*parts)
                target.parent.mkdir(parents=True, exist_ok=True)
                with target.open("wb") as file:
                    shutil.copyfileobj(tar.extractfile(member), file)  # type: ignore[arg-type]
    if absent := [place for place in places.values() if not (staging / place).exists()]:
        raise UserError(f"{path} has no {absent[0].as_posix()}. Download it again.")
    for place in places.values():
        (folder / place).parent.mkdir(parents=True, exist_ok=True)
        (staging / place).rename(folder / place)
    shutil.rmtree(staging)


def fetch_imagenet_c(root: Path, shifts: Sequence[Shift], mirror: str | None, by_hand: Path | None) -> Path:
    folder = root / FOLDER
    held = find_tree(folder) if folder.exists() else {}
    groups = [group for group in GROUPS.values() if any(shift.corruption in group.corruptions for shift in shifts)]
    if by_hand and len(groups) > 1:
        groups = [group for group in groups if group.file == by_hand.name]
        if not groups:
            raise UserError(f"It is not clear which archive {by_hand} is. Keep its name, or name its `corruption`.")
    for group in groups:
        wanted = [shift for shift in shifts if shift.corruption in group.corruptions and shift not in held]
        if not wanted:
            log.info(f"Found what is needed of {group.file} in {folder}.")
            group.own_copy(root).unlink(missing_ok=True)
            continue
        share = min(1.0, MOST_OVER_THE_MEAN * len(wanted) / (len(group.corruptions) * len(SEVERITIES)))
        unpacked = int(share * group.size)
        with at_hand(group, root, folder, unpacked, mirror, by_hand) as path:
            require_disk(unpacked, folder, f"Unpacking {path}")
            log.info(f"Unpacking {len(wanted)} folders from {group.file}.")
            _unpack(path, wanted, folder)
    return folder


def fetch_robustbench_list(root: Path, mirror: str | None, by_hand: Path | None) -> Path:
    target = root / LIST_NAME
    if not target.exists():
        with at_hand(ROBUSTBENCH_LIST, root, root, 0, mirror, by_hand) as path:
            write_atomically(target, path.read_bytes())
    return target
