"""Creates, checks and converts the state that the optimizer keeps for a parameter."""
