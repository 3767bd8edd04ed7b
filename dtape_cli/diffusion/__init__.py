"""Projection: the denoiser, the samplers and their fast paths."""
