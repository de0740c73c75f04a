"""What `packattn pack` reads and writes. It needs the `data` extra."""
