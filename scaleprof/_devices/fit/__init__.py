"""Recovers the lines' own figures from averaged readings. Importing its modules loads NumPy."""
