"""`precision-guard run` puts this folder on the program's path."""
