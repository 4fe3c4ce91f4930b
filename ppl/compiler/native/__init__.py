"""Writes kernels as LLVM IR and turns that into machine code."""
