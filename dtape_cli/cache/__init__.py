"""Projections on disk, found by content."""
