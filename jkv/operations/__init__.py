"""The public functions on caches. Each checks its arguments on the host, then runs one jitted body."""
