"""Exports of operators under construction."""
