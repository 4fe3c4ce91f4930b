"""The back end for processors: turns a graph into native loops, and runs them."""
