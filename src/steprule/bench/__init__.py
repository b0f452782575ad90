"""`steprule bench`: step times on this machine beside the installed peers."""
