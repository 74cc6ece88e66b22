"""Plans and comparisons as terminal output, HTML and DataFrames."""
