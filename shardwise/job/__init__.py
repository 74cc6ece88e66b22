"""What a training job does for itself, on its own ranks: plan, race its plans, watch itself."""
