"""Measuring a cache format on any model, and fitting formats to it."""
