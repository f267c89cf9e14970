"""Private: thread candidates, thread controls and CPU engines."""
