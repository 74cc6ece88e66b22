"""Measuring pooling factors and skew from sample batches, in bounded memory."""
