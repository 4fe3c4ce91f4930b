"""Runs a function for real, and writes down the operators that it runs."""
