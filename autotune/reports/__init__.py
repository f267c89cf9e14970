"""Private: the HTML report and its plots, drawn from a stored study."""
