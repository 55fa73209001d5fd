"""Several fronts on one port. A supervisor owns the workers, and lends each to one front at a time."""
