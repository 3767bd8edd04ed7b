"""The diffusers back end: schedules, rewrites, reduced precision and compilation."""
