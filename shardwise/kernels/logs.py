"""Messages that TorchRec and FBGEMM print about themselves, and that no user can act on."""

import logging
import warnings

#: The start of each message, by its logger.
_LOGGED = {
    "torchrec.distributed.utils": ("Sharding Type is data_parallel, caching params",),
    "torchrec.distributed.comm": ("TORCHREC_RESOLVED_POD_SIZE not set", "[Connection]"),
    "torch.fx._symbolic_trace": ("is_fx_tracing will return true",),
}
_WARNED = (
    r"`torch\.distributed\.(reduce_scatter_tensor|all_gather_into_tensor)` is deprecated",
    r"`broadcast_buffers` is deprecated",
    r"Please use DTensor instead and we are deprecating ShardedTensor",
    # The gradient is right all the same: the tests compare it with the unsharded module's.
    r"fbgemm::\w+: an autograd kernel was not registered",
)


def silence_upstream_logs() -> None:
    """Drop these messages, and no others, from now on."""
    for name in _LOGGED:
        logging.getLogger(name).addFilter(_worth_showing)
    for message in _WARNED:
        warnings.filterwarnings("ignore", message)


def _worth_showing(record: logging.LogRecord) -> bool:
    return not str(record.msg).startswith(_LOGGED.get(record.name, ()))
