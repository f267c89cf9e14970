"""Launch lines and config files for inference engines."""
