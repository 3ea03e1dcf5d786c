"""The coordinator on Ray, and how clients reach it."""
