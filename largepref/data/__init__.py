"""From a preference file to the micro-batches of each step."""
