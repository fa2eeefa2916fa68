"""Operators that act on each element or pair of elements, or only move them."""
