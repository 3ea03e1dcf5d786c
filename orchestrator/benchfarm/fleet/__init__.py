"""Agents as the coordinator sees them."""
