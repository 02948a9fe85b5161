"""The public names. Each loads what it needs when it is called."""
