"""Examples in, operators out. Each method is one file."""
