"""The device's own state: its settings, its generators, and the limits of strict mode."""
