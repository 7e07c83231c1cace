"""Reading tables and Minari datasets."""
