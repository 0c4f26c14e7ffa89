"""Remembers plans and runs them. Start at `dispatch.run`."""
