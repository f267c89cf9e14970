"""The user's own job, tuned as it stands through the observer in its processes."""
