"""A quantised weight. It has the shape and the dtype of the original, but holds only its bytes.

Products and lookups read the bytes, and any other operator gets the values that they stand for. So
a model's own code can go on using the weight. A write replaces all of it, or raises.

`tensors` has the classes and their dispatch. Importing `products`, `views`, `writes` and `stacks`
fills its tables of handlers. Pickles name `unpickled` and `_View` in this package.
"""

from . import products, views, writes
from .stacks import is_stack, times_chosen  # after those three, whose handlers it wraps
from .tensors import Quantised, ReadOnly, check_version, extent, unpickled, with_values
from .tensors import View as _View
from .writes import become
