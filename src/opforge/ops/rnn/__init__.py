"""GRUs and LSTMs."""
