"""Operators that treat each element, or each pair, on its own."""
