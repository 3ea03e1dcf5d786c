"""What adapters share for looking inside a model: counting its operators and reading each runtime's profile."""
