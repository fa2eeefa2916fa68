"""Convolutions and batch norm."""
