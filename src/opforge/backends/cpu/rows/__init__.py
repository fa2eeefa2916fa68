"""Operators that reduce along one axis: softmax, norms and cross-entropy."""
