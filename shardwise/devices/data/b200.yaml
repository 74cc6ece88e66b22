format_version: 1
name: b200
kind: cuda
memory_bytes: 180GB
memory_gb_s: 8000
cache_bytes: 126MB
link_gb_s: 900
host_link_gb_s: 63
network_gb_s: 50
ranks_per_host: 8
host_memory_bytes: 2TiB
source: >-
  B200 SXM. Published: memory, its bandwidth, cache size and the device link (stas00/ml-
  engineering). Assumed: the host link, the network, 8 devices and 2 TiB a host.
