"""Sets of traces: in files that are read on demand, or as separate rows."""
