"""Private: one module per job, joining its domain, exporter and runner for the search loop."""
