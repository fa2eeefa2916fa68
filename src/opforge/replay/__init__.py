"""The front end that records one call of a model, and replays it as a program with no tracer."""
