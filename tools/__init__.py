"""What the build, the demo and the tests need from a checkout."""
