"""Worker processes, their supervision, and the channel between them and the front."""
