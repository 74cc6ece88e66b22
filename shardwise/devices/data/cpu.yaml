format_version: 1
name: cpu
kind: cpu
memory_bytes: 512GiB
memory_gb_s: 200
cache_bytes: 96MiB
cores: 64
link_gb_s: 10
network_gb_s: 12.5
ranks_per_host: 8
source: >-
  Assumed, every figure: a generic two-socket server, whose ranks share its memory, memory
  bandwidth, cache and cores. `shardwise calibrate` measures a real one.
