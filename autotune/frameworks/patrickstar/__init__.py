"""PatrickStar."""
