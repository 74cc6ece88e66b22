"""The constants of the GPU cost model that were fitted to published measurements.

`python -m benchmarks.gpu_costs FOLDER` fits them again, and prints the values to write here.
docs/benchmarks.md has their errors. With a device's bandwidths, the constants give every
coefficient of a device that was never calibrated.
"""

from typing import NamedTuple


class Links(NamedTuple):
    """NCCL inside an NVLink domain, fitted to nccl-tests on A100, Hopper and Blackwell hosts."""

    #: The share of the link's peak that large messages reach.
    share: float = 0.855
    #: The copy of a rank's own part, as a share of the time of sending one.
    own_part: float = 0.501
    #: The latency of any collective's kernel, and what each peer and each hop of a ring add.
    start_ns: float = 7_990.0
    peer_ns: float = 515.0
    hop_ns: float = 442.0
    #: The time that it takes to fill the pipeline, for each unit of the root of the bytes sent.
    fill_ns: float = 4.94


class Pcie(NamedTuple):
    """NCCL between cards that have no NVLink, fitted to nccl-tests on RTX PRO 6000 hosts."""

    #: The share of the host link's peak that two cards reach, and that more of them do.
    pair_share: float = 0.511
    share: float = 0.363


class Network(NamedTuple):
    """NCCL between hosts, fitted to the logs of nccl-tests on twelve clusters."""

    #: The share of the network cards' peak that an all-to-all reaches.
    all_to_all_share: float = 0.885
    #: The latency of using the network at all, of each hop between hosts, and of each far peer.
    start_ns: float = 7_350.0
    hop_ns: float = 5_150.0
    peer_ns: float = 4_620.0
    #: What a chunk waits at each host. Filling the pipeline takes the geometric mean of these
    #: waits and of the bytes' time on the network.
    chunk_ns: float = 117_000.0


class Lookups(NamedTuple):
    """FBGEMM's kernels, fitted to timings of unpooled tables on H100 and H200."""

    #: The share of the memory's peak at which rows and their optimizer state are updated.
    update_share: float = 0.532
    #: How long the device waits for the host to launch a backward pass that has little to do.
    idle_update_ns: float = 311_000.0
    #: The shares of the host link's peak for scattered rows: when read, and read and written back.
    host_read_share: float = 0.799
    host_update_share: float = 0.716
    #: The bytes' worth of cache traffic that it takes to find an id in an offloaded table's cache.
    cache_search_bytes: float = 8_010.0


class Copies(NamedTuple):
    """TorchRec's work around its exchanges, fitted to its steps on 8 H100s."""

    #: The share of the memory's peak that torch and FBGEMM reach when they reorder rows one value
    #: at a time: `permute_2D_sparse_data`, `index_select` and `index_add`.
    reorder_share: float = 0.227


class Constants(NamedTuple):
    """All the fitted constants."""

    links: Links = Links()
    pcie: Pcie = Pcie()
    network: Network = Network()
    lookups: Lookups = Lookups()
    copies: Copies = Copies()


FITTED = Constants()
