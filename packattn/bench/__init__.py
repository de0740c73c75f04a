"""What `packattn bench` runs. Nothing here is public."""
