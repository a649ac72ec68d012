"""Reading, encoding and dividing data sets."""
