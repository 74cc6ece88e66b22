"""Starting ranks, and keeping them in step."""
