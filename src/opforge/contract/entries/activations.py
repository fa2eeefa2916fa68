"""Gates and activations."""
