"""The LSTMs."""
