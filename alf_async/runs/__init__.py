"""What a run keeps on disk. docs/reference/storage.md describes the formats."""
