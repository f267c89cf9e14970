"""The inference engines. Each has a profile, and a module for its rules, export and benchmark."""
