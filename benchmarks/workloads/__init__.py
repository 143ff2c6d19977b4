"""The jobs that are timed. They are plain data, so importing them loads no framework."""
