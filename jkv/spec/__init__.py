"""What a caller chooses: formats, retention and placement. All are checked when they are built."""
