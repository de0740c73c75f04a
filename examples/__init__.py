"""Short programs to read and run, each as `python -m examples.NAME`."""
