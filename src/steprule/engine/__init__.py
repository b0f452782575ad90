"""What the in-place front ends share: settings, state, safety checks and the order of a step. It knows no framework."""
