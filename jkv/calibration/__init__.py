"""What a quantized cache knows of its keys and queries, and its estimate of the error that is left."""
