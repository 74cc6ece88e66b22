"""Times of collectives: a latency, and bytes over the links inside and between hosts."""

from shardwise.devices.cluster import Cluster
from shardwise.estimators.kinds import slowest


class Links:
    """Nanoseconds for each byte that a rank exchanges with each of its peers."""

    def __init__(self, cluster: Cluster) -> None:
        self.c = c = slowest([group.device for group in cluster.groups], cluster.ranks_per_host)
        world, local = cluster.world_size, cluster.ranks_per_host
        self.link, self.network = link, network = c["link_byte_ns"], c["network_byte_ns"]
        self.latency = c["collective_ns"] + (cluster.hosts > 1) * c["network_latency_ns"]
        self.all_to_all = max((local - 1) * link, (world - local) * network)
        self.ring = (world - 1) * max(link * (local > 1), network / local * (world > local))
        self.host_ring = (local - 1) * link
        self.across_hosts = (cluster.hosts - 1) * network


def transfer_ms(cluster: Cluster, intra_host_bytes: float, inter_host_bytes: float) -> float:
    """The time in which one rank sends, or receives, so many bytes point to point."""
    if not (intra_host_bytes or inter_host_bytes):
        return 0.0
    links = Links(cluster)
    wire = max(intra_host_bytes * links.link, inter_host_bytes * links.network)
    return (links.latency + wire) / 1e6
