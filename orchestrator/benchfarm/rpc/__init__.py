"""Stubs generated from protos/coordinator."""
