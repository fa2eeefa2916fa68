"""Storages on the device: their host memory, their accounting, their formats and their saving."""
