"""Scripts to read and run: `python -m examples.demo`."""
