"""Private: serving layouts, their validity rules, and the memory and latency models."""
