"""Convolution and pooling. Kernels see images as (images, height, width, adjacent channels)."""
