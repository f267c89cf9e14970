"""The samplers that choose the next trial from predictions and results."""
