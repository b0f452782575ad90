"""The graph that a rule is traced into: its nodes, what each operation means, and how it is cut into passes."""
