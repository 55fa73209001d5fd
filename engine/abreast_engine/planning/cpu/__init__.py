"""Faster forms of a stage on the CPU: oneDNN kernels, and fusion by Inductor."""
