"""The problem of `inference`: plan serving layouts, measure some, and answer."""
