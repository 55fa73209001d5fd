"""Plans: programs turned into fast batched code."""
