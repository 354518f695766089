"""What a caller chooses: formats, retention, calibration and placement. All are checked when they are built."""
