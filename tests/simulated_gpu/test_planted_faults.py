"""The simulation finds each kind of fault, and finds none once the fault is mended."""

import pytest
import torch
import torch.distributed as dist

from tests.simulated_gpu.simulation import ledger, native


def booked(program, mended):
    ledger.take()
    program(mended)
    return ledger.take()


def race(mended):
    values, side = torch.ones(4, device="cuda"), torch.cuda.Stream()
    values.record_stream(side)
    if mended:
        side.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(side):
        values.add_(1)


def race_with_a_collective(mended):
    values = torch.ones(4, device="cuda")
    work = dist.all_reduce(values, async_op=True)
    if mended:
        work.wait()
    values.sum()
    work.wait()


def early_free(mended):
    values, side = torch.ones(4, device="cuda"), torch.cuda.Stream()
    side.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(side):
        values.sum()
    if mended:
        values.record_stream(side)


def two_devices(mended):
    torch.ones(4, device="cuda") + torch.ones(4, device="cuda" if mended else "cpu")


def collective_on_the_host(mended):
    dist.all_reduce(torch.ones(4, device="cuda" if mended else "cpu"))


def cpu_only_operator(mended):
    values = torch.arange(4.0, device="cuda")
    torch.histc(values, 2) if mended else torch.histogram(values, 2)


@pytest.mark.parametrize(
    ("program", "kind"),
    [
        (race, "race"),
        (race_with_a_collective, "race"),
        (early_free, "early free"),
        (two_devices, "device"),
        (collective_on_the_host, "device"),
        (cpu_only_operator, "cpu-only"),
    ],
)
def test_a_fault_is_found_until_it_is_mended(gpus, program, kind):
    (planted,), (mended,) = (gpus.run(booked, program, each, world_size=1) for each in (0, 1))
    assert {fault.partition(":")[0] for fault in planted.faults} == {kind}
    assert not mended.faults


def count_waits():
    values = torch.arange(4, device="cuda")
    programs = {
        "item": lambda: values.sum().item(),
        "tolist": values.tolist,
        "mask": lambda: values[values > 1],
        "unique": values.unique,
        "repeat": lambda: values.repeat_interleave(values),
        "upload": lambda: torch.tensor([1], device="cuda"),
        "synchronize": torch.cuda.synchronize,
        "sized repeat": lambda: values.repeat_interleave(values, output_size=6),
        "sort": values.sort,
    }
    return {name: len(booked(lambda _, run=run: run(), 0).waits) for name, run in programs.items()}


def test_waits_of_the_host_are_counted(gpus):
    (waits,) = gpus.run(count_waits, world_size=1)
    assert waits == dict.fromkeys(waits, 1) | {"sized repeat": 0, "sort": 0}


def read_a_copy_early_and_in_time():
    copy = torch.arange(3, device="cuda").to("cpu", non_blocking=True)
    done = torch.cuda.current_stream().record_event()
    early = copy.tolist()
    done.synchronize()
    return early, copy.tolist()


def test_a_copy_reaches_the_host_only_once_it_has_waited(gpus):
    assert gpus.run(read_a_copy_early_and_in_time, world_size=1) == [([-1, -1, -1], [0, 1, 2])]


def exchange(rank_1_dtype, rank_1_expects):
    dtype, expected = (rank_1_dtype, rank_1_expects) if dist.get_rank() else (torch.float32, 2)
    sent, received = (torch.ones(rows, dtype=dtype, device="cuda") for rows in (4, expected + 2))
    dist.all_to_all_single(received, sent, [expected, 2], [2, 2])


@pytest.mark.parametrize("rank_1", [(torch.float16, 2), (torch.float32, 3)])
def test_ranks_must_agree_on_types_and_sizes(gpus, rank_1):
    with pytest.raises(AssertionError, match="ranks differ"):
        gpus.run(exchange, *rank_1)


def wait_for_a_rank_that_never_comes():
    if dist.get_rank():
        dist.barrier()


def test_ranks_that_hang_are_ended(gpus):
    with pytest.raises(AssertionError, match="did not finish"):
        gpus.run(wait_for_a_rank_that_never_comes, timeout_s=0.5)


def test_a_missing_compiler_is_named(monkeypatch):
    monkeypatch.setattr(native, "COMPILER", "no-such-compiler")
    assert "no-such-compiler" in native.obstacle() or torch.version.cuda
