"""The definitions that all back ends share."""
