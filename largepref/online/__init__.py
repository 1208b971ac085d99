"""Training on the policy's own samples, in rounds."""
