"""Changes to rows between steps."""
