"""Tensors that say they are on cuda:0, and compute on the CPU with real values.

They carry torch's CUDA dispatch keys, so CUDA's autocast rules and `is_cuda` branches apply. Mixing
devices raises as on a GPU, and each point at which the host would wait is noted.

    with simulated_cuda() as device:
        Trainer(**on_simulated_cuda("bf16-mixed")).test(model, datamodule=data)
    print(device.waits)

It runs no backward pass, kernel, stream or NCCL. It needs torch 2.13's CPU build on Linux.
"""

import ctypes
import sys
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from traceback import walk_stack
from unittest import mock

import torch
from lightning.pytorch.accelerators import CPUAccelerator
from lightning.pytorch.plugins import MixedPrecision
from lightning.pytorch.strategies import SingleDeviceStrategy
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map

IS_POSSIBLE = sys.platform == "linux" and torch.__version__.startswith("2.13.")
IS_POSSIBLE &= torch.version.cuda is None
CUDA = torch.device("cuda", 0)

aten = torch.ops.aten
_COMPOSITE = torch._C.DispatchKey.CompositeImplicitAutograd
_INDEXING = {aten.index, aten.index_put_, aten.index_put, aten._index_put_impl_}
_WAITING = {
    *(aten._local_scalar_dense, aten.nonzero, aten.masked_select, aten.bincount),
    *(aten._unique2, aten.unique_dim, aten.unique_consecutive, aten.equal, aten.allclose),
}


@dataclass
class Device:
    waits: list[str] = field(default_factory=list)
    """For each wait of the host, its cause and the line of the package that led to it."""
    n_flash_calls: int = 0

    def wait(self, cause):
        ours = (
            f"{Path(frame.f_code.co_filename).name}:{line}"
            for frame, line in walk_stack(sys._getframe())
            if frame.f_globals.get("__name__", "").startswith("meds_lightning.")
        )
        self.waits.append(f"{cause} at {next(ours, 'a library')}")


_device = Device()


class _OnDevice(torch.Tensor):
    __torch_function__ = torch._C._disabled_torch_function_impl

    @staticmethod
    def __new__(cls, values):
        with torch.inference_mode(values.is_inference()):
            self = torch.Tensor._make_wrapper_subclass(
                cls,
                values.shape,
                strides=values.stride(),
                storage_offset=values.storage_offset(),
                dtype=values.dtype,
                device=CUDA,
            )
        self.on_cpu = values
        return self

    def __repr__(self):
        return f"_OnDevice({self.on_cpu!r})"

    def __format__(self, spec):
        return format(self.cpu(), spec)

    def __deepcopy__(self, memo):
        return self.detach().clone()

    def __reduce_ex__(self, protocol):
        return self.detach().cpu().__reduce_ex__(protocol)

    def tolist(self):
        return self.cpu().tolist()

    def numpy(self, force=False):
        if not force:
            raise TypeError("can't convert cuda:0 device type tensor to numpy.")
        return self.detach().cpu().numpy()

    @classmethod
    def __torch_dispatch__(cls, function, types, args=(), kwargs=None):
        return _dispatch(function, args, kwargs or {})


class _Mode(TorchDispatchMode):
    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        return _dispatch(function, args, kwargs or {})


def _dispatch(function, args, kwargs):
    operation, leaves = function.overloadpacket, tree_leaves((args, kwargs))
    simulated = [each for each in leaves if isinstance(each, _OnDevice)]
    asked = next((each for each in leaves if isinstance(each, torch.device)), None)
    if not simulated and (asked is None or asked.type != "cuda"):
        return function(*args, **kwargs)
    if torch._C._dispatch_has_kernel_for_dispatch_key(function.name(), _COMPOSITE):
        with _Mode():  # Inference mode hands composite operations over whole.
            return function._op_dk(_COMPOSITE, *args, **kwargs)

    ends_on_device = asked is None or asked.type == "cuda"
    if operation is aten._to_copy:
        _note_copy(args[0], ends_on_device, kwargs.get("non_blocking"))
    elif operation is aten.copy_:
        ends_on_device = isinstance(args[0], _OnDevice)
        _note_copy(args[1], ends_on_device, kwargs.get("non_blocking") or any(args[2:]))
    elif operation in _INDEXING:
        _check_indexing(*args[:3])
    elif simulated and any(_is_on_host(each) and each.ndim for each in leaves):
        raise RuntimeError(f"{function}: expected one device, and found cuda:0 and cpu")
    asks_for_size = function is aten.repeat_interleave.Tensor and kwargs.get("output_size") is None
    if operation in _WAITING or asks_for_size:
        _device.wait(operation.__name__)

    result = function(*tree_map(_to_host, args), **tree_map(_to_host, kwargs))
    if not ends_on_device:
        return result
    given = {id(each.on_cpu): each for each in simulated}

    def to_device(value):
        if not isinstance(value, torch.Tensor):
            return value
        return given[id(value)] if id(value) in given else _OnDevice(value)

    return tree_map(to_device, result)


def _is_on_host(value):
    return isinstance(value, torch.Tensor) and not isinstance(value, _OnDevice)


def _to_host(value):
    if isinstance(value, _OnDevice):
        return value.on_cpu
    return torch.device("cpu") if isinstance(value, torch.device) else value


def _note_copy(source, ends_on_device, non_blocking):
    if ends_on_device == _is_on_host(source) and not non_blocking:
        _device.wait("blocking copy to the device" if ends_on_device else "copy to the host")


def _check_indexing(tensor, indices, values=None):
    if _is_on_host(tensor):
        raise RuntimeError("indices should be on the cpu, where the indexed tensor is")
    if _is_on_host(values) and values.numel() > 1:
        raise RuntimeError("the values are on the cpu, and the indexed tensor is on cuda:0")
    for index in indices:
        if _is_on_host(index):
            _device.wait("index from the host")
        elif index is not None and index.dtype == torch.bool:
            _device.wait("boolean index")


def _flash(query, key, value, bounds, _, longest, __, *, scale=None, window_size=(-1, -1)):
    """The contract of torch's variable-length FlashAttention, and its result."""
    assert (query.device, bounds.device, bounds.dtype) == (CUDA, CUDA, torch.int32)
    assert {query.dtype, key.dtype, value.dtype} in ({torch.float16}, {torch.bfloat16})
    assert (query.ndim, query.stride(-1), type(longest)) == (3, 1, int)
    lengths, (left, right) = bounds.on_cpu.diff().tolist(), window_size
    assert (sum(lengths), max(lengths)) == (len(query), longest)
    _device.n_flash_calls += 1
    sees = torch.block_diag(*(torch.ones(n, n, dtype=torch.bool) for n in lengths)).tril(right)
    mask = _OnDevice(sees if left < 0 else sees.triu(-left))
    heads = (each.transpose(0, 1) for each in (query, key, value))
    attended = torch.nn.functional.scaled_dot_product_attention(*heads, mask, scale=scale)
    return attended.transpose(0, 1)


_PATCHES = {
    "torch.cuda._lazy_init": lambda: None,
    "torch.cuda.amp.common.amp_definitely_not_available": lambda: False,
    "torch.cuda.is_bf16_supported": lambda *_, **__: True,
    "torch.cuda.get_device_capability": lambda *_: (9, 0),
    "torch.cuda.is_current_stream_capturing": lambda: False,
    "torch.backends.cuda.is_flash_attention_available": lambda: True,
    "torch.version.cuda": "13.0",
    "torch.__future__._swap_module_params_on_conversion": True,
    "torch.nn.attention.varlen.varlen_attn": _flash,
}


@contextmanager
def simulated_cuda():
    """Within this, `cuda:0` exists. Yields what is noted of it."""
    _device.waits, _device.n_flash_calls = [], 0
    # A CPU build has no device guard for CUDA. Lend it the CPU's, which does nothing.
    c10 = ctypes.CDLL(str(Path(torch.__file__).parent / "lib/libc10.so"))
    guards = (ctypes.c_void_p * 2).in_dll(c10, "_ZN3c104impl26device_guard_impl_registryE")
    guards[1] = guards[1] or guards[0]
    with ExitStack() as stack:
        for name, value in _PATCHES.items():
            stack.enter_context(mock.patch(name, value))
        stack.callback(torch._C._set_only_lift_cpu_tensors, torch._C._only_lift_cpu_tensors())
        torch._C._set_only_lift_cpu_tensors(True)
        stack.enter_context(torch.autograd.set_multithreading_enabled(False))
        stack.enter_context(_Mode())
        yield _device


class _Accelerator(CPUAccelerator):
    def setup_device(self, device):
        pass


def on_simulated_cuda(precision="32-true"):
    """Arguments of a Trainer."""
    settings = {"accelerator": _Accelerator(), "strategy": SingleDeviceStrategy(CUDA), "devices": 1}
    if "mixed" in precision:
        return settings | {"plugins": [MixedPrecision(precision, "cuda")]}
    return settings | {"precision": precision}
