"""What is described: settings, models, hardware, and the values that users give."""
