"""What `threads` and `tune` share: timing a program, and the evidence of a race."""
