"""Operators that reduce or move whole rows: softmax, norms, losses, embeddings and experts."""
