"""Exports of operators under construction."""

__all__: list[str] = []
