"""The checks of scripts/gpu-check.

Each takes a device and a dtype, and yields a description, a measured value and its upper limit.
"""
