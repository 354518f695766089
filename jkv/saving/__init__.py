"""Caches on disk, in a form that owes nothing to the in-memory layout. docs/file-format.md has the format."""
