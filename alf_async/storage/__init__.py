"""What a run keeps on disk. docs/storage.md describes the formats."""
