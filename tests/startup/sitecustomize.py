"""Runs first in each interpreter that a test starts."""

import gc

# Importing torch makes millions of objects, and at Python's own pace a quarter of its time goes to
# collecting garbage.
gc.set_threshold(100_000)
