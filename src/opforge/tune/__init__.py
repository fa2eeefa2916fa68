"""What `opforge tune` measures, and how it turns timings into a profile."""
