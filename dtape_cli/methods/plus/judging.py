"""The rules by which a part earns its place. Where the evidence is unclear, it has not."""

import math
from enum import Enum, auto

from torch import Tensor

from dtape_cli.methods.plus.drift import Reading
from dtape_cli.methods.plus.evidence import RARE, agreement, clearance, correlation, diversity, is_clustered

# Distances from the stored statistics.
QUIET = 0.02  # clean images are often this far, since training augments them
FAR = 0.1  # heavily augmented ImageNet models come near this on clean images
NEARLY_FAR = 0.075
ONE_OF_MANY = 0.6  # the most that a stream of one class has; one of k classes has a k-th of it
NEARER, RESTORED = 0.6, 0.35  # a view's, as a share of the originals'
# Shares of the diversity that batch statistics give.
SAME_CLASSES, COLLAPSED, ONE_CLASS = 0.92, 0.7, 0.3
# Shares of another's clearance.
CLEARER, MUCH_CLEARER, AS_CLEAR, NEARLY_AS_CLEAR = 1.1, 1.3, 0.9, 0.7
# Correlations with the originals' logits.
FOLLOWS, RELATED, DISTANTLY_RELATED = 0.7, 0.5, 0.25
MANY_CLASSES = 16  # effective ones, among which batch statistics erase no class
# Shares of the predictions that adapting changes.
LEAST_CHANGE = 0.025  # less is not worth any risk
MORE_THAN_CLEAN, MOST = 0.1, 0.5  # views change few of a clean stream's, and batch statistics far from most
MORE_THAN_SOUND = 1 / 3  # shrinking the images changes fewer of a classifier that recognises them
MOSTLY_DISTINCT = 0.85  # effective classes an image; what batch statistics leave of a few classes repeats itself


class Finding(Enum):
    NO_DRIFT = auto()  # or none that the mix of classes could not explain
    MIXED = auto()  # drift, on classes as mixed as the source's
    TEXTURED = auto()  # the same, where a texture has misled the frozen model, however sure it is
    RESTORED = auto()  # drift on few classes, which a view undoes
    LOPSIDED = auto()  # drift on classes too lopsided for batch statistics
    UNCLEAR = auto()  # drift has narrowed the predictions, or the classes are lopsided
    VARIED = auto()  # no statistics to judge by, and many classes


def is_quiet(frozen: Reading) -> bool:
    return frozen.distance < QUIET and not frozen.has_drifted


def is_varied(logits: Tensor) -> bool:
    return diversity(logits) > math.log(MANY_CLASSES)


def is_plainly_mixed(frozen: Reading) -> bool:
    """No view could change that finding."""
    return frozen.has_drifted and is_varied(frozen.logits)


def _chance(logits: Tensor) -> float:
    """How far a ratio of clearances strays on so few images."""
    return 1.5 / math.sqrt(len(logits))


def is_clearer(logits: Tensor, other: Tensor, factor: float = CLEARER) -> bool:
    return clearance(logits) > (factor + _chance(logits)) * clearance(other)


def _is_as_clear(logits: Tensor, other: Tensor, share: float) -> bool:
    return clearance(logits) >= share * clearance(other)


def _is_as_diverse(logits: Tensor, other: Tensor, share: float) -> bool:
    return diversity(logits) >= share * diversity(other)


def has_collapsed(frozen: Reading, batch: Tensor) -> bool:
    """Drift has pushed the frozen model into a few classes, so its sureness means nothing."""
    least = FAR
    if batch.shape[1] > MANY_CLASSES:  # a few of many lie far from the stored statistics without any drift
        least = max(NEARLY_FAR, ONE_OF_MANY / math.exp(diversity(frozen.logits)))
    return frozen.is_extreme and frozen.distance > least and not _is_as_diverse(frozen.logits, batch, COLLAPSED)


def may_be_textured(frozen: Reading, batch: Tensor) -> bool:
    """A warp keeps the colours and edges that the first layer sees. A stream of few classes has its own."""
    is_deep = frozen.unexplained < frozen.distance / 2
    is_overturned = 1 - agreement(batch, frozen.logits) > MOST
    return is_deep and is_overturned and diversity(batch) > math.log(max(MANY_CLASSES, MOSTLY_DISTINCT * len(batch)))


def rests_on_texture(frozen: Reading, shrunk: Tensor) -> bool:
    """`shrunk` is the frozen model on smaller images, which have the same objects and another texture."""
    return 1 - agreement(shrunk, frozen.logits) > MORE_THAN_SOUND


def witness(frozen: Reading, restored: Reading) -> Reading:
    """Where a view has undone some of the drift, it shows the classes better than the originals do."""
    return restored if restored.distance < NEARER * frozen.distance else frozen


def diagnose(frozen: Reading, restored: Reading, batch: Tensor, lopsided: float) -> Finding:
    """`restored` is the frozen model on a restored view; `batch`, on the originals under batch statistics."""
    best = witness(frozen, restored)
    view_helps = best is restored and is_clearer(restored.logits, frozen.logits)
    is_near = restored.distance < min(RESTORED * frozen.distance, FAR)
    has_drifted = (
        frozen.has_drifted
        or view_helps
        or (is_near and _is_as_diverse(restored.logits, batch, SAME_CLASSES))
        or _is_as_diverse(frozen.logits, batch, SAME_CLASSES)
        or _is_as_clear(batch, frozen.logits, AS_CLEAR)
    )
    if not has_drifted:
        return Finding.NO_DRIFT
    if is_varied(best.logits) or _is_as_diverse(best.logits, batch, 1 - lopsided):
        return Finding.MIXED
    if view_helps and is_near and is_clearer(restored.logits, batch):
        return Finding.RESTORED
    # On lopsided classes, batch statistics draw boundaries through the middle of a class, where images are dense.
    cuts_well = _is_as_clear(batch, frozen.logits, NEARLY_AS_CLEAR) or is_clustered(batch)
    return Finding.UNCLEAR if cuts_well or has_collapsed(frozen, batch) else Finding.LOPSIDED


def best_statistics(frozen: Reading, batch: Tensor, balanced: Tensor) -> str:
    """For an unclear finding: if giving each predicted class equal weight helps, the classes are lopsided."""
    if not is_clearer(balanced, batch):
        return "batch"
    if not has_collapsed(frozen, batch):
        return "balanced" if is_clearer(balanced, frozen.logits) else "stored"
    # Balancing a collapsed model's predictions may only repeat the collapse.
    count, classes = batch.shape
    return "balanced" if count >= RARE * classes and _is_as_diverse(balanced, batch, ONE_CLASS) else "batch"


def keeps_the_cue(view: Tensor, base: Tensor) -> bool:
    """A view that erases what tells the classes apart may be sure, but it no longer follows the originals."""
    if not _is_as_diverse(view, base, SAME_CLASSES):
        return False
    if is_clearer(view, base):
        return correlation(view, base) > DISTANTLY_RELATED
    return correlation(view, base) > RELATED and _is_as_clear(view, base, NEARLY_AS_CLEAR)


def improves_on_frozen(view: Tensor, frozen: Tensor) -> bool:
    """The stricter test, for when no statistics show that there is drift to undo."""
    follows = correlation(view, frozen) > FOLLOWS and _is_as_diverse(view, frozen, SAME_CLASSES)
    return follows and is_clearer(view, frozen, MUCH_CLEARER)


def matches_base(clear: float, base: Tensor, views: int) -> bool:
    """The more views, the more they gain from their averaging. One alone must be clearer to be worth having."""
    if is_clustered(base):  # which leaves little to mend
        return clear >= CLEARER * clearance(base)
    return clear >= {1: CLEARER, 2: AS_CLEAR}.get(views, NEARLY_AS_CLEAR) * clearance(base)


def has_strayed(learned: Tensor, source: Tensor) -> bool:
    """Whether learning has lost the classes. Both are logits for the same images, under the same statistics."""
    return correlation(learned, source) < RELATED or not _is_as_diverse(learned, source, COLLAPSED)


def beats_frozen(clear: float, logits: Tensor, frozen: Reading, finding: Finding) -> bool:
    """The plainer the drift, by the statistics or by the predictions that change, the less the margins must show."""
    changed = 1 - agreement(logits, frozen.logits)
    if changed <= LEAST_CHANGE:
        return False
    has_many_classes = is_varied(frozen.logits) or finding is Finding.TEXTURED
    if has_many_classes and changed > (MORE_THAN_CLEAN if finding is Finding.VARIED else MOST):
        return True
    is_plain = frozen.unexplained > FAR or frozen.distance > 2 * FAR
    weight = 3 if logits.shape[1] <= MANY_CLASSES else 1.5  # among many classes, clean images often change too
    needed = _chance(logits) + (0.55 if is_plain else max(0.55, 1.3 - weight * changed))
    if finding is Finding.MIXED and frozen.is_extreme:  # drift is certain, though it may change few predictions
        needed = min(needed, CLEARER)
    is_better = clear * diversity(logits) > needed * clearance(frozen.logits) * diversity(frozen.logits)
    return is_better or has_collapsed(frozen, logits)
