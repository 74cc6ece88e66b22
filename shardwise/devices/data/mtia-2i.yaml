format_version: 1
name: mtia-2i
kind: mtia
memory_bytes: 128GB
memory_gb_s: 204.8
cache_bytes: 256MB
cache_gb_s: 2700
host_link_gb_s: 32
network_gb_s: 6.25
ranks_per_host: 8
host_memory_bytes: 1TiB
source: >-
  Built for inference. Published: LPDDR5 and SRAM sizes and bandwidths, and the host link
  (Meta's MTIA 300 paper, tables I and III; a third party's survey of Meta's MTIA posts). This
  is the larger of its 64 and 128 GB builds. Assumed: the network, 8 devices and 1 TiB a host.
