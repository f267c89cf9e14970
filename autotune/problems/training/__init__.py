"""The problem of `search`: plan training layouts, measure some, and answer."""
