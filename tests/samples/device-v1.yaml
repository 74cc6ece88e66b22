# Version 1 of the device format, with every key. It must load for ever: do not edit it.
format_version: 1
base: h100
name: sample-gpu
kind: cuda
memory_bytes: 94GB
memory_gb_s: 3900
cache_bytes: 50MiB
cache_gb_s: 5500
cores: 132
link_gb_s: 300
host_link_gb_s: 60
network_gb_s: 25
ranks_per_host: 4
host_memory_bytes: 1TiB
source: Made up, as a sample of the format.
calibration:
  backend: fbgemm
  hardware: no real machine
  coefficients: {}
  median_error: 0.08
