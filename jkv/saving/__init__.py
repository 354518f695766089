"""Caches on disk, in a form that owes nothing to the in-memory layout. docs/saving.md has the format."""
