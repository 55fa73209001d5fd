"""Programs: per-example functions as data."""
