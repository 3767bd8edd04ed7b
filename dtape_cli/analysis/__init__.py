"""A-distance, tables and figures."""
