"""How operators are declared, and how a call finds its back end and its plan."""
