"""From a model and a cluster to a plan: enumerate, choose, place, polish, check."""
