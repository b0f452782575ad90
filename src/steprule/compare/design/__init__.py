"""The protocol: who enters, which runs are made, and what follows from them. Nothing here trains or writes."""
