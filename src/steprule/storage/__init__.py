"""How numbers are held between steps. A format is traced like a rule, so every back end gets it."""
