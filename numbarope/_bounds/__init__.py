"""How far a result may be from the reference, and the comparison with it."""
