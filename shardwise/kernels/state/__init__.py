"""A sharded model's weights and optimizer state: collected, checkpointed and moved."""
