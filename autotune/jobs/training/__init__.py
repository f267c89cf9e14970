"""Private: training layouts, their validity rules, and the memory and step-time models."""
