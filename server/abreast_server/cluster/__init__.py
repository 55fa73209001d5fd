"""Workers on a Ray cluster. Each actor runs the same worker process as one host does, and relays to it."""
