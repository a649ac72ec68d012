"""From what clients send, and from trace files, to one stack, and back."""
