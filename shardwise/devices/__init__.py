"""Devices, clusters and the catalogue of known hardware."""
