"""Submit functions written for one example, in this process or to a server."""
