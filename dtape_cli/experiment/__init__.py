"""Streams, the predict-then-update loop, and what a run leaves behind."""
