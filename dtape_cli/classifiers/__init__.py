"""A model spec becomes a module that takes images in [0, 1]."""
