"""Products with quantised weights, and the values that those stand for."""
