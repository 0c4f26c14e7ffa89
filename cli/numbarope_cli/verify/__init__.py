"""`numbarope verify`: its cases and their inputs, the workers that run them, and its report."""
