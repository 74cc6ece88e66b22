format_version: 1
name: this-cpu
kind: cpu
memory_bytes: 25273536512
memory_gb_s: 20.0
cache_bytes: 33554432
cores: 2
link_gb_s: 10.0
host_link_gb_s: 32.0
network_gb_s: 12.5
ranks_per_host: 2
host_memory_bytes: 0
source: 'Read from the operating system: memory, cores and, on Linux, cache size. Assumed: every
  bandwidth. `shardwise calibrate` measures them. Measured: the coefficients under `calibration`,
  which replace what they bear on.'
calibration:
  backend: FBGEMM
  hardware: AMD EPYC, 2 core(s), 2 rank(s)
  coefficients:
    adagrad_miss_ns: 60.9
    adagrad_row_ns: 76.1
    adagrad_value_ns: 4.53
    bag_ns: 5.89
    cache_line_ns: 2.78
    cold_launch_ns: 583000.0
    dense_adaptive_spilled_value_ns: 3.17
    dense_adaptive_table_ns: 4500.0
    dense_adaptive_value_ns: 2.96
    dense_gradient_value_ns: 0.174
    dense_id_ns: 4.99
    dense_launch_ns: 134000.0
    dense_line_ns: 2.96
    dense_sgd_spilled_value_ns: 0.0509
    dense_sgd_table_ns: 1490.0
    dense_sgd_value_ns: 0.647
    dense_spilled_bag_ns: 124.0
    dense_update_launch_ns: 151000.0
    feature_ns: 926.0
    fused_launch_ns: 180000.0
    fused_update_launch_ns: 72300.0
    gradient_output_value_ns: 0.424
    gradient_value_ns: 0.0592
    map_gradient_value_ns: 0.357
    map_row_ns: 619.0
    map_spilled_row_ns: 5260.0
    map_value_ns: 0.269
    memory_line_ns: 4.96
    output_value_ns: 0.196
    page_ns: 12.0
    page_table_ns: 46.6
    pooled_half_value_ns: 0.0456
    pooled_id_ns: 7.48
    pooled_value_ns: 0.0223
    quant_id_ns: 11.5
    quant_launch_ns: 56300.0
    quant_value_ns: 0.0096
    repeated_row_ns: 35.0
    rowwise_adagrad_value_ns: 1.12
    rowwise_launch_ns: 58100.0
    sequence_half_value_ns: 1.3
    sequence_id_ns: 46.6
    sequence_value_ns: 0.0105
    sgd_value_ns: 0.496
    shared_table_id_ns: 4.77
    sort_id_ns: 13.6
    spilled_gradient_ns: 6.5
    spilled_gradient_value_ns: 0.176
    spilled_value_ns: 0.241
    unique_row_ns: 9.54
    update_half_miss_ns: 108.0
    update_half_value_ns: 1.32
    update_line_ns: 12.1
    update_page_ns: 43.5
    update_row_ns: 16.5
    update_table_ns: 4880.0
    vectorised_gradient_value_ns: 0.00664
    vectorised_value_ns: 0.0385
    all_gather_byte_ns: 1.02
    all_gather_ns: 130000.0
    all_reduce_byte_ns: 0.511
    all_reduce_ns: 166000.0
    all_to_all_byte_ns: 0.592
    all_to_all_ns: 84200.0
    reduce_scatter_byte_ns: 1.96
    reduce_scatter_ns: 169000.0
    bucket_id_ns: 8.62
    exchange_ns: 1580000.0
    join_blocks_byte_ns: 0.287
    join_byte_ns: 0.0902
    join_strips_byte_ns: 0.547
    pooled_feature_ns: 4170.0
    receive_bag_ns: 18.0
    receive_id_ns: 2.02
    replicas_ns: 2050000.0
    send_bag_ns: 8.98
    send_id_ns: 2.13
    sequence_copy_byte_ns: 0.146
    sequence_exchange_ns: 130000.0
    sequence_feature_ns: 14600.0
    shard_copy_byte_ns: 0.285
    step_ns: 1510000.0
  median_error: 0.078
  errors:
    kernels: [0.119, 0.364]
    collectives: [0.169, 0.51]
    steps: [0.078, 0.236]
  cases:
    kernels: 582
    collectives: 96
    steps: 95
