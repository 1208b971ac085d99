"""Checkpoints that any number of ranks can write, and any other number can read."""
