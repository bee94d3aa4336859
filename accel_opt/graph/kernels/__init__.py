"""Kernels in C++ for the CPU, behind XLA's foreign calls. Whatever they compute, XLA can too, more slowly."""
