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
    adagrad_value_ns: 5.53
    bag_ns: 8.5
    cache_line_ns: 4.68
    dense_adaptive_table_ns: 8350.0
    dense_adaptive_value_ns: 4.44
    dense_gradient_value_ns: 0.163
    dense_id_ns: 3.15
    dense_launch_ns: 88300.0
    dense_line_ns: 2.37
    dense_sgd_table_ns: 1930.0
    dense_sgd_value_ns: 0.78
    dense_spilled_bag_ns: 155.0
    dense_update_launch_ns: 146000.0
    feature_ns: 1230.0
    fused_launch_ns: 221000.0
    fused_update_launch_ns: 70600.0
    gradient_output_value_ns: 0.364
    gradient_value_ns: 0.0827
    map_depth_ns: 401.0
    map_gradient_value_ns: 0.288
    map_row_ns: 276.0
    map_value_ns: 1.09
    memory_line_ns: 4.23
    output_value_ns: 0.373
    page_ns: 13.5
    page_table_ns: 64.1
    pooled_half_value_ns: 0.0502
    pooled_id_ns: 8.19
    pooled_value_ns: 0.014
    quant_id_ns: 9.87
    quant_launch_ns: 28700.0
    quant_value_ns: 0.00874
    repeated_row_ns: 56.6
    rowwise_adagrad_value_ns: 1.11
    sequence_half_value_ns: 1.27
    sequence_id_ns: 56.0
    sequence_value_ns: 0.0436
    sgd_value_ns: 0.411
    sort_id_ns: 11.6
    spilled_gradient_ns: 9.14
    spilled_gradient_value_ns: 0.153
    spilled_value_ns: 0.147
    unique_row_ns: 4.52
    update_half_value_ns: 1.76
    update_line_ns: 10.0
    update_page_ns: 85.9
    update_row_ns: 34.8
    update_table_ns: 3810.0
    vectorised_gradient_value_ns: 0.0
    vectorised_value_ns: 0.0
    all_gather_byte_ns: 1.07
    all_gather_ns: 122000.0
    all_reduce_byte_ns: 0.449
    all_reduce_ns: 163000.0
    all_to_all_byte_ns: 0.603
    all_to_all_ns: 88200.0
    reduce_scatter_byte_ns: 2.07
    reduce_scatter_ns: 155000.0
    bucket_id_ns: 13.0
    exchange_ns: 2030000.0
    join_blocks_byte_ns: 0.285
    join_byte_ns: 0.0708
    join_strips_byte_ns: 0.522
    pooled_feature_ns: 4420.0
    receive_bag_ns: 25.5
    receive_id_ns: 1.94
    replicas_ns: 2370000.0
    send_bag_ns: 9.62
    send_id_ns: 2.13
    sequence_copy_byte_ns: 0.118
    sequence_exchange_ns: 234000.0
    sequence_feature_ns: 19700.0
    shard_copy_byte_ns: 0.306
    step_ns: 752000.0
  median_error: 0.056
  p90_error: 0.436
  errors:
    kernels: [0.148, 0.39]
    collectives: [0.2, 0.507]
    steps: [0.056, 0.436]
  cases:
    kernels: 582
    collectives: 96
    steps: 84
