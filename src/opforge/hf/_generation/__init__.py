"""Native generation for the models of transformers."""
