"""Private: one small module per target framework or engine."""
