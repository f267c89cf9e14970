"""Private: the declaration of each job's settings, on the frozen objects that carry them inward.

A model's shape keys are declared in `models/shape.py`, and a cluster's in `hardware/cluster.py`.
"""
