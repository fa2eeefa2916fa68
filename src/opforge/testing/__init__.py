"""The contract suite: every operator against float64. `opforge check` and the tests both run it."""
