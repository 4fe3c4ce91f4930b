"""The forms that a program takes between recording and machine code: tape, graph and kernels."""
