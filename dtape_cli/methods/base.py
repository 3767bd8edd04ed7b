"""What a method is."""

from collections.abc import Collection, Iterable, Sequence
from typing import Any, ClassVar

from torch import Tensor, nn

from dtape_cli.classifiers.classifier import Classifier
from dtape_cli.classifiers.copying import frozen_copy
from dtape_cli.classifiers.statistics import batch_norms, store_statistics
from dtape_cli.diffusion.settings import Sampler
from dtape_cli.methods.published import Published, benchmark_for


class Method(nn.Module):
    """Gets its own copy of the classifier: frozen, in eval mode, and on the device.

    Keyword arguments of `__init__` that have defaults are the method's options.
    """

    projections: ClassVar[Sequence[Sampler]] = ()  # the views that it needs
    adapts: ClassVar[bool] = True  # whether its health is worth watching
    prefers_bf16: ClassVar[bool] = False  # whether it costs enough for the small loss of precision to pay
    guards_itself: ClassVar[bool] = False  # whether it stays with the frozen model where adapting would do harm
    may_skip_views: ClassVar[bool] = False  # if so, `views` makes each projection only when it is read
    passes_kept: ClassVar[float] = 1  # whose activations wait for a backward pass at one time, if it learns
    published: ClassVar[Published] = {}
    version: ClassVar[int] = 1  # raise it whenever the same options give other results
    # The attributes that a step may change. Unless a class names them itself, all of its attributes count.
    state: ClassVar[Sequence[str]]

    def __init__(self, model: Classifier) -> None:
        super().__init__()
        self.model = model  # the network that `export` starts from
        self.parts_in_use: dict[str, int] = {}  # if it has a choice: the images of the last batch that each served
        self.frozen_logits: Tensor | None = None  # for the last batch, if it computed them anyway in fp32
        self.is_learning = True  # False in a step whose changes will be undone, so it may leave the learning out

    @classmethod
    def projections_at(cls, size: int) -> Sequence[Sampler]:
        """Those that images of this side need."""
        return cls.projections

    @classmethod
    def defaults_for(cls, model: Classifier) -> dict[str, Any]:
        """Options whose default is another for this classifier."""
        return cls.published.get(benchmark_for(model), {})

    def left_alone(self, images: int) -> Collection[str]:
        """Those of `state` that a step on so many images will not change. They need no copy to undo it."""
        return ()

    def forward(self, x: Tensor, views: Sequence[Tensor]) -> Tensor:
        """Return logits for the images `x`, and learn from them. `views` are their projections."""
        raise NotImplementedError

    def export(self, batches: Iterable[Tensor]) -> Classifier:
        """A model to run frozen on images like these. If it used batch statistics, theirs become its stored ones."""
        model = frozen_copy(self.model)
        if any(layer.training for layer in batch_norms(self.model)):
            store_statistics(model, batches)
        return model.eval()
