"""Attention, without ever storing the scores."""
