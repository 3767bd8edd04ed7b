"""The `meta` device, standing in for a GPU. Each tensor has a twin on the CPU, so that values can steer code."""

from functools import cache
from importlib.resources import files

import torch
import yaml
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only
from torch.utils.weak import WeakIdKeyDictionary

META, CPU = torch.device("meta"), torch.device("cpu")
MAY_MIX_DEVICES = {"_to_copy", "copy_", "index", "index_put", "index_put_", "_index_put_impl_"}
# On a real device, torch picks another operator for these before it looks for a kernel.
CHOSEN_BY_DEVICE = {"convolution_backward", "_scaled_dot_product_flash_attention_for_cpu"}


@cache
def _declarations():
    text = (files("torchgen") / "packaged/ATen/native/native_functions.yaml").read_text(encoding="utf-8")
    return {entry["func"].partition("(")[0]: entry for entry in yaml.load(text, yaml.CSafeLoader)}


def mps_has(name):
    entry = _declarations().get(name, {})
    backends = [key.strip() for keys in entry.get("dispatch", ()) for key in keys.split(",")]
    if "MPS" in backends or any(key.startswith("Composite") for key in backends):
        return True
    if "structured_delegate" in entry:
        return mps_has(entry["structured_delegate"])
    return not backends


class Tracer(TorchDispatchMode):
    """`faults` lists what a GPU, or Apple's, would refuse."""

    def __init__(self):
        super().__init__()
        self.twins, self.faults, self.operators = WeakIdKeyDictionary(), set(), set()

    def _twin(self, tensor):
        if not tensor.is_meta:
            return tensor
        storage = tensor.untyped_storage()
        if storage not in self.twins:
            self.twins[storage] = torch.zeros(storage.nbytes(), dtype=torch.uint8).untyped_storage()
        twin = torch.empty(0, dtype=tensor.dtype)
        return twin.set_(self.twins[storage], tensor.storage_offset(), tensor.shape, tensor.stride())

    def _stand_in(self, result, inputs):
        held = result.untyped_storage()
        storages = (tensor.untyped_storage() for tensor in inputs if tensor.is_meta)
        storage = next((one for one in storages if self.twins[one] is held), None)
        if storage is None:
            storage = torch.UntypedStorage(held.nbytes(), device=META)
            self.twins[storage] = held
        stand_in = torch.empty(0, dtype=result.dtype, device=META)
        return stand_in.set_(storage, result.storage_offset(), result.shape, result.stride())

    def _check(self, function, inputs, results):
        name = function._schema.name.removeprefix("aten::")
        overload = ".".join(filter(None, [name, function._schema.overload_name]))
        self.operators.add(overload)
        if name not in MAY_MIX_DEVICES and any(not tensor.is_meta and tensor.ndim for tensor in inputs):
            self.faults.add(f"{overload} mixes devices")
        if name.startswith("index") and not inputs[0].is_meta:
            self.faults.add(f"{overload} mixes devices")
        if any(tensor.dtype == torch.float64 for tensor in results):
            self.faults.add(f"{overload} gives float64")
        if name not in CHOSEN_BY_DEVICE and not mps_has(overload):
            self.faults.add(f"MPS lacks {overload}")

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        inputs = [leaf for leaf in tree_leaves((args, kwargs)) if isinstance(leaf, torch.Tensor)]
        target = kwargs.get("device") or (META if any(tensor.is_meta for tensor in inputs) else CPU)
        if target != META and not any(tensor.is_meta for tensor in inputs):
            return function(*args, **kwargs)
        real_args, real_kwargs = tree_map_only(torch.Tensor, self._twin, (args, kwargs))
        result = function(*real_args, **real_kwargs | ({"device": CPU} if "device" in kwargs else {}))
        if target != META:
            return result
        self._check(function, inputs, [leaf for leaf in tree_leaves(result) if isinstance(leaf, torch.Tensor)])
        if function._schema.is_mutable and real_args and result is real_args[0]:
            if torch.Tag.inplace_view in function.tags:
                function(*args, **kwargs)
            return args[0]
        return tree_map_only(torch.Tensor, lambda tensor: self._stand_in(tensor, inputs), result)


class Literals(TorchFunctionMode):
    """torch drops Python's numbers on their way to `meta`, so here they go through the CPU."""

    def __torch_function__(self, function, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        if function is torch.Tensor.new_tensor:
            return torch.tensor(args[1], dtype=kwargs.get("dtype", args[0].dtype)).to(args[0].device)
        if function in (torch.tensor, torch.as_tensor) and kwargs.get("device") == META:
            return function(*args, **kwargs | {"device": None}).to(META)
        if function is torch.Tensor.quantile:  # it chooses the precision of its ranks by the device
            return function(args[0].cpu(), *args[1:], **kwargs).to(args[0].device)
        if function is torch.Tensor.tolist:
            return function(args[0].cpu())
        if function in (torch.Tensor.__getitem__, torch.Tensor.__setitem__) and args[0].is_meta:
            parts = args[1] if isinstance(args[1], tuple) else (args[1],)
            index = tuple(torch.tensor(part) if isinstance(part, list) else part for part in parts)
            values = [torch.as_tensor(value, dtype=args[0].dtype) for value in args[2:]]
            return function(args[0], index, *values)
        return function(*args, **kwargs)
