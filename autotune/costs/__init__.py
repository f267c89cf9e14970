"""Private: the seconds that one operation takes on one device."""
