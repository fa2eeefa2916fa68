"""GRU and LSTM layers."""
