"""Errors, validation and file handling that every layer shares."""
