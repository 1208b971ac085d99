"""A causal LM as a scorer: examples in, token log-probs out."""
