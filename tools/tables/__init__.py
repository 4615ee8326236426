"""The scripts that write the tables of the docs."""
