"""From a described launch to a running kernel."""
