"""Private: the bodies of the functions that `autotune` exports. Import them from there."""
