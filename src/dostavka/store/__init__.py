"""All SQL: the tables, their migrations and one small file per dialect."""
