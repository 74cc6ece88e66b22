format_version: 1
name: mtia-v1
kind: mtia
memory_bytes: 64GB
memory_gb_s: 176
cache_bytes: 128MB
cache_gb_s: 800
host_link_gb_s: 16
network_gb_s: 3.125
ranks_per_host: 8
host_memory_bytes: 1TiB
source: >-
  Built for inference. Published: LPDDR5 and SRAM sizes and bandwidths, and a PCIe 4 x8 link,
  taken as 16 GB/s (a third party's survey of Meta's MTIA posts). Assumed: the network, 8
  devices and 1 TiB a host.
