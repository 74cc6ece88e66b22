"""Runs each operator of torch and FBGEMM on the device through its CPU kernel, and books it."""

import functools
import re
import warnings
from pathlib import Path
from types import SimpleNamespace

import torch
import torchgen
from fbgemm_gpu import quantize_utils

from tests.simulated_gpu.simulation import ledger

#: Operators whose CUDA kernels always read a size or a value back.
_WAITING = re.compile(
    r"aten::(_local_scalar_dense|nonzero\b|masked_select|_unique|unique_|equal|bincount)"
)
_INDEXING = re.compile(r"aten::(index\.|_?index_put)")
#: FBGEMM's lookups take their learning rate, and their unused host weights, on the CPU.
_LOOKUP = "fbgemm::split_embedding"

_has_kernel = torch._C._dispatch_has_kernel_for_dispatch_key
_library = functools.cache(lambda namespace: torch.library.Library(namespace, "IMPL"))


def tensors_in(values):
    """Return the tensors in nested lists, tuples and dicts."""
    if isinstance(values, torch.Tensor):
        return [values]
    if isinstance(values, dict):
        values = list(values.values())
    if isinstance(values, list | tuple):
        return [tensor for value in values for tensor in tensors_in(value)]
    return []


def on_host(value):
    """Return `value` with each device tensor in it as a CPU tensor over the same memory."""
    if isinstance(value, list | tuple):
        return [on_host(each) for each in value]
    if isinstance(value, dict):
        return {key: on_host(each) for key, each in value.items()}
    if isinstance(value, torch.device):
        return torch.device("cpu")
    if not (isinstance(value, torch.Tensor) and value.is_cuda):
        return value
    if not value.numel():
        return torch.empty(value.shape, dtype=value.dtype, device="cpu")
    storage = value.untyped_storage()
    same = torch._C._construct_storage_from_data_pointer(
        storage.data_ptr(), torch.device("cpu"), storage.nbytes()
    )
    empty = torch.empty(0, dtype=value.dtype, device="cpu")
    return empty.set_(same, value.storage_offset(), value.shape, value.stride())


def on_device(tensor, device):
    """Copy a CPU tensor to the device, off the books."""
    copy = torch.empty_like(tensor, device=device)
    on_host(copy).copy_(tensor)
    return copy


def named_arguments(op, args, kwargs):
    """Return all of an operator's arguments by name, with their defaults."""
    names, defaults = _signature(op)
    return defaults | dict(zip(names, args, strict=False)) | kwargs


def register(name, kernel, key="CUDA"):
    """Make `kernel` the device's implementation of an operator."""
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # torch warns of each kernel that is replaced.
        _library(name.partition("::")[0]).impl(find(name), kernel, key)


def stand_in(name, body, **booking):
    """Run `body` for an operator that has no CPU kernel. It gets the arguments as attributes."""
    register(name, _kernel(name, body, **booking))


def find(name):
    """Return the operator that the dispatcher calls `name`."""
    namespace, _, rest = name.partition("::")
    base, _, overload = rest.partition(".")
    return getattr(getattr(getattr(torch.ops, namespace), base), overload or "default")


@functools.cache
def _signature(op):
    arguments = op._schema.arguments
    return [each.name for each in arguments], {each.name: each.default_value for each in arguments}


def _kernel(name, body=None, cpu_only=False, also_writes=(), guard=lambda _: None):
    op = find(name)
    # A number in a tensor's place arrives as a number, which needs these operators' Scalar forms.
    on_cpu = op.overloadpacket if re.match(r"aten::(remainder|fmod|bitwise_|xlogy)", name) else op
    written = [a.name for a in op._schema.arguments if a.alias_info and a.alias_info.is_write]
    # FBGEMM's check writes only where an id is wrong.
    written = [] if "bounds_check" in name else [*written, *also_writes]

    def run(*args, **kwargs):
        with torch._C.DisableTorchFunction(), torch._C._AutoDispatchBelowADInplaceOrView():
            named, inputs = named_arguments(op, args, kwargs), tensors_in((args, kwargs))
            device = next((t.device for t in inputs if t.is_cuda), kwargs.get("device") or "cuda")
            if cpu_only:
                ledger.fault("cpu-only", name)
            _check_devices(name, named, inputs)

            host_args, host_kwargs = on_host(args), on_host(kwargs)
            host = named_arguments(op, host_args, host_kwargs)
            result = body(SimpleNamespace(**host)) if body else on_cpu(*host_args, **host_kwargs)
            outputs = tensors_in([named[each] for each in written])
            twins = tensors_in([host[each] for each in written])
            for output, twin in zip(outputs, twins, strict=True):
                if output.shape != twin.shape:
                    on_host(output.resize_(twin.shape)).copy_(twin)
            result = _results(result, dict(zip(map(id, twins), outputs, strict=True)), device)

            if name == "aten::_local_scalar_dense":
                ledger.touch(ledger.here(name), inputs, [])
            else:
                for _ in range(_launches(name, args)):
                    ledger.launch(name, inputs, outputs + tensors_in(result), guard(named))
            if _makes_host_wait(name, named):
                ledger.host_waits(name)
            return result

    return run


def _results(result, outputs, device):
    if isinstance(result, list | tuple):
        return type(result)([_results(each, outputs, device) for each in result])
    if not isinstance(result, torch.Tensor):
        return result
    return outputs[id(result)] if id(result) in outputs else on_device(result, device)


def _check_devices(name, named, inputs):
    devices = {str(tensor.device) for tensor in inputs if tensor.is_cuda or tensor.dim()}
    if len(devices) < 2 or name.startswith(_LOOKUP):
        return
    if _INDEXING.match(name) and named["self"].is_cuda:
        ledger.host_waits(f"{name} with indices on the host")
    else:
        ledger.fault("device", f"{name} of tensors on {' and '.join(sorted(devices))}")


def _makes_host_wait(name, named):
    if _INDEXING.match(name):
        return any(index.dtype is torch.bool for index in tensors_in(named["indices"]))
    if name == "aten::repeat_interleave.Tensor":
        return named["output_size"] is None
    if name == "aten::segment_reduce":
        return named["lengths"] is not None and not named["unsafe"]
    if name.startswith("fbgemm::permute_") and "sparse_data" in name:
        return named.get("permuted_lengths_sum") is None
    return bool(_WAITING.match(name))


def _launches(name, args):
    """A foreach operator is one kernel if its lists are alike, and else one for each tensor."""
    if not name.startswith("aten::_foreach_"):
        return 1
    lists = [each for each in args if isinstance(each, list) and tensors_in(each)]
    one_type = len({tensor.dtype for tensor in tensors_in(lists)}) == 1
    dense = all(tensor.is_contiguous() for tensor in tensors_in(lists))
    alike = all(len({tensor.shape for tensor in row}) == 1 for row in zip(*lists, strict=True))
    return 1 if one_type and dense and alike else len(lists[0])


def _copy(target, source, non_blocking=False):
    with torch._C.DisableTorchFunction(), torch._C._AutoDispatchBelowADInplaceOrView():
        on_host(target).copy_(on_host(source))
        if not target.numel():
            return target
        access = ledger.launch("aten::copy_", [source], [target])
        if not target.is_cuda and non_blocking and target.is_pinned():
            ledger.delay_copy(access, target)
        elif not target.is_cuda:
            ledger.host_waits("copy to the host")
        elif not source.is_cuda and not non_blocking:
            ledger.host_waits("blocking copy to the device")
    return target


def _permute_columns(pooled, offsets, order, *_):
    parts = pooled.split(on_host(offsets).diff().tolist(), dim=1)
    return torch.cat([parts[index] for index in on_host(order).tolist()], dim=1)


def _triton_kernel(name, on_cpu):
    def run(tensor, *args, output_dtype=None, **kwargs):
        result = on_cpu(on_host(tensor), *args, **kwargs)
        result = on_device(result.to(output_dtype or result.dtype), tensor.device)
        ledger.launch(name, [tensor], [result])
        return result

    return run


def _cpu_only_operators(names):
    """Return those of `names` that have no CUDA kernel in a real build."""
    table = Path(torchgen.__file__).parent / "packaged/ATen/native/native_functions.yaml"
    aten = {
        "aten::" + entry.partition("(")[0]
        for entry in table.read_text().split("\n- func: ")[1:]
        if re.search(r"^    (\w+, )*CPU\b", entry, re.MULTILINE)
        and not re.search(r"\bCUDA\b|Composite", entry)
    }
    listed = Path(__file__).with_name("fbgemm_cuda_operators.txt").read_text()
    on_cuda = {f"fbgemm::{name}" for name in re.sub("#.*", "", listed).split()}
    fbgemm = {name for name in names if name.startswith("fbgemm::") and "_embedding_" not in name}
    return aten | (fbgemm - on_cuda)


def install():
    """Give a kernel to each operator that has got no stand-in."""
    register("aten::copy_", _copy)
    register("aten::record_stream", ledger.record_stream)
    register("fbgemm::new_managed_tensor", lambda like, sizes: like.new_empty(sizes))
    register("fbgemm::new_unified_tensor", lambda like, sizes, mapped: like.new_empty(sizes))
    # Its CPU kernel has the backward pass inside, where it would not be booked.
    register("fbgemm::permute_pooled_embs_auto_grad_split", _permute_columns, "AutogradCUDA")
    quantize_utils.quantize_mx4 = _triton_kernel("quantize_mx4", quantize_utils.py_quantize_mx4)
    quantize_utils.triton_dequantize_mx4 = _triton_kernel(
        "dequantize_mx4", quantize_utils.py_dequantize_mx4
    )

    names = [n for n in torch._C._dispatch_get_all_op_names() if re.match("(aten|fbgemm)::", n)]
    cpu_only = _cpu_only_operators(names)
    for name in names:
        foreach = name.startswith("aten::_foreach_") and not name.endswith("out")
        if (foreach or _has_kernel(name, "CPU")) and not _has_kernel(name, "CUDA"):
            register(name, _kernel(name, cpu_only=name in cpu_only))
