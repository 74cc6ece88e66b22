# Version 1 of the model format, with every key. It must load for ever: do not edit it.
format_version: 1
name: shop
batch_size: 512
optimizer: rowwise_adagrad
inference: false
dense_parameters: 2e6
dense_sharding: fsdp
wire_dtype: bf16
pipeline_depth: 2
min_width: 16
defaults: {dim: 64, pooling_factor: 1}
tables:
  - {name: user, rows: 4e7, dim: 128, zipf: 1.05, hashed: true, sharding: row_wise}
  - name: item
    rows: 1000000
    pooling_factor: 12.5
    num_features: 2
    bags_per_sample: 1.5
    pooling: mean
    dtype: fp16
    optimizer: adagrad
    module: sparse.bags
    frequency: [[10, 0.2], [1000, 0.7]]
    row_load: [0.75, 0.25]
    kernel: [fused, fused_uvm_caching]
    cache_fraction: 0.25
    ranks: 0-2
    exact_optimizer: true
  - {name: flag_, count: 2, rows: 100, weighted: true, group: flags}
