"""Rows that find their tokens through a page table, and a host-side allocator for the pages."""
