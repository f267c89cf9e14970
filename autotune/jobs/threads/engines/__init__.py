"""The engines that `threads` can time, one to a module."""
