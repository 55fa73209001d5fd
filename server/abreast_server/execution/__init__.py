"""What happens inside a worker: decode, run, encode. Only this part of the server imports torch."""
