"""What follows from posterior draws: predictions, summaries and exports."""
