"""Back ends: each turns a traced program into a step on real memory."""
