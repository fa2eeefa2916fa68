import sys

# The device is permanent, and other tests need stock torch. So test_npu.py runs these in a child.
collect_ignore = [] if "torch_npu" in sys.modules else ["on_device"]
