"""Timing one batch through Ray and through the store. Only the measuring actors import torch."""
