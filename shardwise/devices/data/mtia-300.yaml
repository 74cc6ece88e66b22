format_version: 1
name: mtia-300
kind: mtia
memory_bytes: 216GB
memory_gb_s: 6100
cache_bytes: 192MB
cache_gb_s: 11400
link_gb_s: 800
host_link_gb_s: 64
network_gb_s: 200
ranks_per_host: 16
host_memory_bytes: 2TiB
source: >-
  Built for training. Published: HBM and SRAM sizes and bandwidths, the host link, and links of
  800 GB/s among 16 devices and 200 GB/s beyond (Meta's MTIA 300 paper, tables I and III).
  Assumed: that those links are per direction, and 2 TiB for each 16 devices.
