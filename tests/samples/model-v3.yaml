format_version: 3
name: shop
batch_size: 512
optimizer: rowwise_adagrad
dense_parameters: 2000000
dense_sharding: fsdp
dense_ms: 12.5
dense_flops: 30000000.0
dense_overlap: 0.25
dense_activation_bytes: 4096
pipeline: lookahead
wire_dtype: bf16
pipeline_depth: 2
min_width: 16
tables:
- {name: user, rows: 40000000, dim: 128, pooling_factor: 1.0, zipf: 1.05, hashed: true, sharding: [row_wise]}
- {name: item, rows: 1000000, dim: 64, pooling_factor: 12.5, num_features: 2, bags_per_sample: 1.5, pooling: mean, dtype: fp16, optimizer: adagrad, module: sparse.bags, frequency: [[10, 0.2], [1000, 0.7]], row_load: [0.75, 0.25], kernel: [fused, fused_uvm_caching], ranks: [0, 1, 2], cache_fraction: 0.25, exact_optimizer: true}
- {name: flag_0, rows: 100, dim: 64, pooling_factor: 1.0, weighted: true, group: flags}
- {name: flag_1, rows: 100, dim: 64, pooling_factor: 1.0, weighted: true, group: flags}
- {name: history, rows: 1000, dim: 16, pooling: none, distinct: [[16, 4.0], [4096, 90.5]], dedup: true, lookahead: true, per_host: true}
- {name: query, rows: 1000, dim: 16, optimizer: partial_rowwise_adam, module: mc, collection: managed_collision, remap_row_bytes: 24, remap_id_bytes: 8, returns_ids: true}
