"""State dicts, checkpoints and resharding."""
