"""The search for the best plan and for its bound. `solver` runs the stages."""
