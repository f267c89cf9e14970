"""Private: one module for each training framework, with its rules, export and log reader."""
