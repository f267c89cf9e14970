"""Private: plans the training of any PyTorch module, which traces describe in place of formulas."""
