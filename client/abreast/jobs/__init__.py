"""A job: inputs cut into chunks, run in the background, and handed back as results."""
