"""dtape's own small diffusion model, which `dtape train` makes."""
