"""What everything is made of: components, specs, seeds, arrays and state files."""
