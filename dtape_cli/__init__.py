"""Test-time adaptation with cached diffusion projections. The Python API is in `dtape_cli.api`."""

__version__ = "0.2.0"
