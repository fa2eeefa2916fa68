"""The cases of `opforge bench`, and how they are timed and reported."""
