"""The types of sweeps, inventories, plans and results, and how they are read."""
