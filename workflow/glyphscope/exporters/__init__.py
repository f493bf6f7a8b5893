"""Export a cleaned dataset from its original images."""

EXPORT_FORMATS = ("folders", "parquet", "npz")
