"""`opforge.load`, which runs a program from `torch.export`. A warm start imports no tracer."""
