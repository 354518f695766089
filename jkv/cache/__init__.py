"""The pytree of one layer. Only this folder touches its fields, through functions that keep its invariants."""
