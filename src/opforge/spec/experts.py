"""How the back ends see the routing of tokens to their experts, and back.

Each of T tokens goes to K experts. `places` is (T, K) and int32, and gives the row of each copy
once the copies are sorted by expert. A place past the last row is a copy that was dropped.
"""

MOST_EXPERTS = 4096  # the most that the kernel's counting sort can take
