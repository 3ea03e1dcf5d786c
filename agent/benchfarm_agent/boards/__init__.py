"""What the hardware is, and what its sensors read."""
