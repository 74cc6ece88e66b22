# Version 1 of the cluster format, with every key. It must load for ever: do not edit it.
format_version: 1
ranks_per_host: 2
host_memory_bytes: 256GiB
reserve: 0.25
groups:
  - {device: a100-80, count: 1, memory_bytes: 60GiB}
  - {device: {base: h100, name: slow-h100, memory_gb_s: 2000}, count: 1}
  - {device: device-v1.yaml, count: 2}
