"""Empty caches, and the choice of their back end."""
