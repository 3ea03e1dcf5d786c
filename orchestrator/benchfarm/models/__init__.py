"""Finding model files and reading what they need."""
