"""Operators that are made of others."""
