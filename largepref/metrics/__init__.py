"""What a run records, shows and warns about."""
