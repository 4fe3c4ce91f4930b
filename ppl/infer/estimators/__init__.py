"""The terms of which objectives build a loss and its gradient."""
