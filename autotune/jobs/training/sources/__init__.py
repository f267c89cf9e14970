"""What a training search trains: a described model, a module, or a command with no model."""
