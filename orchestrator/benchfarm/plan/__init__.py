"""Pure functions from a sweep and the devices' capabilities to jobs and their rounds."""
