"""Pure functions from raw observations to results and verdicts."""
