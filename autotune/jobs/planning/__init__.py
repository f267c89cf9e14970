"""Private: what training and serving share on the way from a request to an answer."""
