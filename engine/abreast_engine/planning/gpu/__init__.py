"""What a plan does differently on a GPU."""
