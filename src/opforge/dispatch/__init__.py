"""How a call finds its back end and its plan."""
