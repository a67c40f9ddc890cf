"""Making a state, finding its parts, and checking that it fits."""
