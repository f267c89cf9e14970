"""Read the files of a run that the user already has, and give them back with a new layout."""
