"""The SIMD back end. Each function plans what its namesake in the reference computes."""

from .. import functions_of
from .tuning import in_pairs, may_round

globals().update(functions_of(__name__))
