"""Every private torch API that the engine names, so that a torch upgrade is this folder's work."""
