"""Where studies are stored, and how they are created, resumed and read."""
