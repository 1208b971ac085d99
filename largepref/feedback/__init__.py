"""What ranks an online run's samples."""
