"""The micro-kernels: their record, the table that picks one, and each kind's packers and tile."""
