"""Decides when to compile a function, keeps its programs, and calls them."""
