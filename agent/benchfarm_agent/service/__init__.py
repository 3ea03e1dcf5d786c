"""The long-lived agent: it serves rounds and supervises workers, and never imports a runtime."""
