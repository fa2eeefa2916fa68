"""What kernels run on: threads, memory, plans, the machine, and torch's private calls."""
