"""Projection: denoisers, samplers, and the projector that turns pixels into pixels."""
