"""Operators whose weight is quantised."""
